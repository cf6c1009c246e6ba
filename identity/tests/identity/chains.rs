use lazaret_identity::Error;
use lazaret_identity::credential::{Budget, Chain, Claims, Format, MAX_DEPTH};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::issuing::*;
use crate::{at, key, refused};

/// Link `number` is issued by key `10 + number` to the next.
fn link(number: u8, change: impl FnOnce(&mut Claims)) -> Value {
    let [issuer, holder, hub] = [10 + number, 11 + number, 3].map(|seed| key(seed).did().clone());
    let mut claims =
        Claims::new(format!("urn:{number}"), issuer, holder, hub, vec!["a".into()], at(0)..at(100));
    claims.depth = MAX_DEPTH.saturating_sub(number);
    claims.parent = number.checked_sub(1).map(|above| format!("urn:{above}"));
    change(&mut claims);
    let signer = (0..=u8::MAX).map(key).find(|key| *key.did() == claims.issuer).unwrap();
    claims.issue(&signer, [Format::DataIntegrity, Format::Jwt][usize::from(number % 2)]).unwrap()
}

fn read(links: &[Value]) -> Result<Chain, Error> {
    Chain::read(json!(links).to_string().as_bytes())
}

#[test]
fn a_chain_of_mixed_formats_leads_to_its_last_holder() {
    let links: Vec<_> = (0..=MAX_DEPTH).map(|number| link(number, |_| ())).collect();
    let chain = read(&links).unwrap();
    assert_eq!((&chain.first().issuer, &chain.last().subject), (key(10).did(), key(18).did()));
    assert_eq!(chain.to_json(), json!(links));
    for (seed, link) in (10..).zip(chain.links()) {
        link.verify(&implied(seed), at(0)).unwrap();
    }
    refused(chain.extended(link(8, |_| ())), "more than 7 times");
    refused(read(&links[1..]), "must come first");
    refused(read(&[]), "no credential");
}

#[test]
fn refuses_each_way_to_widen_or_graft() {
    let first = link(0, |c| c.budget = Some(Budget::of_tasks(5)));
    let second = |change: fn(&mut Claims)| read(&[first.clone(), link(1, change)]);
    second(|c| c.budget = Some(Budget::of_tasks(5))).unwrap();
    refused(second(|c| c.issuer = key(9).did().clone()), "is held by");
    refused(second(|c| c.parent = Some("urn:other".into())), "`parent`");
    refused(second(|c| c.parent = None), "`parent`");
    refused(second(|c| c.hub = key(9).did().clone()), "`hub`");
    refused(second(|c| c.depth = MAX_DEPTH), "less than 7");
    refused(second(|c| c.agents.push("b".into())), "adds the agent `b`");
    refused(second(|c| c.valid_until = at(101)), "must expire by");
    refused(second(|c| c.budget = Some(Budget::of_tasks(6))), "budget");
    refused(read(&[link(0, |c| c.depth = 0), link(1, |c| c.depth = 0)]), "cannot be passed on");

    let silent = second(|_| ()).unwrap();
    refused(silent.extended(link(2, |c| c.budget = Some(Budget::of_tasks(6)))), "budget");
}

#[derive(Debug)]
struct Rights {
    /// One bit for each agent.
    agents: u8,
    until: i64,
    depth: u8,
    tasks: Option<u32>,
}

impl Rights {
    fn are_within(&self, above: &Self) -> bool {
        self.agents & !above.agents == 0
            && self.until <= above.until
            && self.depth < above.depth
            && self.tasks.zip(above.tasks).is_none_or(|(own, theirs)| own <= theirs)
    }
}

#[test]
fn a_chain_is_read_exactly_when_each_link_is_within_all_above_it() {
    let mut random = SmallRng::seed_from_u64(1);
    let mut outcomes = [0; 2];
    for _ in 0..300 {
        let (mut granted, mut links) = (Vec::<Rights>::new(), Vec::new());
        for number in 0..4 {
            // Most links narrow, so that chains grow long enough to matter.
            let rights = Rights {
                agents: if random.random_bool(0.8) {
                    15 >> number
                } else {
                    random.random_range(0..16)
                },
                until: 100 - i64::from(number)
                    + random.random_range(0..2) * random.random_range(0..3),
                depth: 6 - 2 * number + u8::from(random.random_bool(0.2))
                    - u8::from(number < 3 && random.random_bool(0.2)),
                tasks: random.random_bool(0.5).then(|| random.random_range(0..4)),
            };
            links.push(link(number, |claims| {
                claims.agents = (0..4)
                    .filter(|bit| rights.agents >> bit & 1 == 1)
                    .map(|bit| bit.to_string())
                    .collect();
                (claims.valid_until, claims.depth) = (at(rights.until), rights.depth);
                claims.budget = rights.tasks.map(Budget::of_tasks);
            }));
            let narrows = granted.iter().all(|above| rights.are_within(above));
            assert_eq!(read(&links).is_ok(), narrows, "{rights:?} under {granted:?}");
            outcomes[usize::from(narrows)] += usize::from(number > 1);
            if !narrows {
                break;
            }
            granted.push(rights);
        }
    }
    assert!(outcomes.iter().all(|count| *count > 50), "too few long chains: {outcomes:?}");
}
