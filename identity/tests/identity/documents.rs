use lazaret_identity::{jcs, json};
use lazaret_testkit::shared;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

fn parse(text: &str) -> Result<Value, String> {
    json::parse(text.as_bytes()).map_err(|error| error.to_string())
}

#[test]
fn refuses_keys_that_parsers_read_differently() {
    for (text, cause) in [
        (r#"{"a":1,"a":2}"#, "appears twice"),
        (r#"[{"x":{"a":1, "\u0061" : 2}}]"#, "appears twice"),
        (r#"{"a":{"b":[1]},"a":2}"#, "appears twice"),
        (r#"{"n":{"$serde_json::private::Number":"1"}}"#, "reserved"),
        (r#"{"\u0024serde_json::private::RawValue":"[]"}"#, "reserved"),
    ] {
        assert!(parse(text).unwrap_err().contains(cause), "{text}");
    }
}

#[test]
fn accepts_what_only_looks_like_a_duplicate() {
    for text in [r#"{"a":{"a":1},"b":[{"a":1},{"a":2}]}"#, r#"{"a":"a","b":"\"a\":{","c":"\\"}"#] {
        assert_eq!(parse(text).unwrap().to_string(), text);
    }
    assert_eq!(parse("\u{feff}{}\r\n").unwrap(), json!({}));
}

#[test]
fn keeps_numbers_exact_and_bounds_depth_and_count() {
    let numbers = "[3,1.50,9007199254740993]";
    assert_eq!(parse(numbers).unwrap().to_string(), numbers);
    let nested = |depth| parse(&("[".repeat(depth) + &"]".repeat(depth)));
    assert!(nested(json::MAX_DEPTH).is_ok());
    assert!(nested(json::MAX_DEPTH + 1).unwrap_err().contains("nested"));
    assert!(
        parse(&format!("[{}0]", "0,".repeat(json::MAX_VALUES))).unwrap_err().contains("values")
    );
}

#[test]
fn never_accepts_more_than_serde_json_does() {
    let mut random = SmallRng::seed_from_u64(1);
    let pieces = ["{", "}", "[", "]", "\"a\"", "\"", "\\", ":", ",", "1", " ", "\"\\u0061\""];
    for _ in 0..20_000 {
        let length = random.random_range(0..10);
        let text: String =
            (0..length).map(|_| pieces[random.random_range(..pieces.len())]).collect();
        match (parse(&text), serde_json::from_str::<Value>(&text)) {
            (Ok(ours), Ok(theirs)) => assert_eq!(ours, theirs),
            (Err(cause), Ok(_)) => assert!(cause.contains("twice"), "{text}: {cause}"),
            (ours, Err(_)) => assert!(ours.is_err(), "{text}"),
        }
    }
}

#[test]
fn canonical_form_refuses_numbers_that_would_change() {
    let canonical = |text| jcs::canonical(&parse(text).unwrap());
    assert_eq!(canonical("[1.50,1e-07,-0.0,1E3,100]").unwrap(), b"[1.5,1e-7,0,1000,100]");
    for text in ["9007199254740993", "{\"a\":[0.1000000000000000000001]}", "1e400", "1e-400"] {
        assert!(canonical(text).is_err(), "{text}");
    }
}

#[test]
fn canonical_form_matches_the_published_vectors() {
    let Some(folder) = shared("vectors/jcs") else { return };
    let read = |side: &str, name: &str| std::fs::read(folder.join(side).join(name)).unwrap();
    for name in ["arrays.json", "french.json", "structures.json", "unicode.json", "weird.json"] {
        let value = json::parse(&read("input", name)).unwrap();
        assert_eq!(jcs::canonical(&value).unwrap(), read("output", name), "{name}");
    }
    // This one holds 333333333.33333329, which JCS rounds. Its rounded form is a fixed point.
    assert!(jcs::canonical(&json::parse(&read("input", "values.json")).unwrap()).is_err());
    let rounded = read("output", "values.json");
    assert_eq!(jcs::canonical(&json::parse(&rounded).unwrap()).unwrap(), rounded);
}
