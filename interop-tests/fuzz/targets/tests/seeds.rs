//! Keeps the targets working between runs of the fuzzer.

use lazaret_fuzz_targets::{check, names, seeds};

/// A seed that is refused would leave the fuzzer outside its parser.
#[test]
fn every_seed_is_accepted_and_its_halves_break_no_promise() {
    let mut refused = Vec::new();
    for target in names() {
        for (number, seed) in seeds(target).iter().enumerate() {
            refused.extend((!check(target, seed)).then_some((target, number)));
            check(target, &seed[..seed.len() / 2]);
        }
    }
    assert_eq!(refused, []);
}

#[test]
fn the_fuzzer_has_every_target() {
    let manifest: toml::Table = include_str!("../../Cargo.toml").parse().unwrap();
    let programs = manifest["bin"].as_array().unwrap();
    let listed: Vec<_> = programs.iter().map(|it| it["name"].as_str().unwrap()).collect();
    assert_eq!(listed, names().collect::<Vec<_>>());
}
