//! Terms only ever narrow on their way down.

use std::collections::BTreeSet;

use lazaret_provenance::delegation::{Origin, Terms};
use rand::seq::IteratorRandom;

use super::*;

fn some_agents(random: &mut SmallRng) -> BTreeSet<String> {
    ('a'..='l').filter(|_| random.random_bool(0.8)).map(String::from).collect()
}

fn first(random: &mut SmallRng) -> Terms {
    let [hub, task, kind, authority, subject] = ["hub", "1", "did", "key", "me"].map(String::from);
    Terms {
        origin: Origin { hub, task, kind, authority, subject },
        path: Vec::new(),
        scope: some_agents(random),
        depth: random.random_range(0..9),
        budget: [("actions".into(), random.random_range(0..100))].into(),
        deadline_ms: Some(random.random_range(0..100)),
        labels: ["customer".into()].into(),
    }
}

#[test]
fn what_is_handed_down_is_within_all_above_it_and_any_widening_is_named() {
    let mut random = SmallRng::seed_from_u64(10);
    for _ in 0..300 {
        let mut chain = vec![first(&mut random)];
        loop {
            let above = chain.last().unwrap();
            let is_new = |name: &&String| !above.path.contains(&Terms::place("hub", name));
            let Some(agent) = above.scope.iter().filter(is_new).choose(&mut random) else { break };
            let place = ("hub", agent.as_str());
            let own = above.below(place, &some_agents(&mut random), random.random_range(0..9));
            assert_eq!(own.beyond(above, place), None);
            assert!(chain.iter().all(|it| own.scope.is_subset(&it.scope) && own.depth <= it.depth));

            let widened = |change: &dyn Fn(&mut Terms)| {
                let mut wider = own.clone();
                change(&mut wider);
                wider.beyond(above, place)
            };
            assert_eq!(widened(&|it| it.scope.extend(["z".into()])), Some("scope"));
            assert_eq!(widened(&|it| it.depth = above.depth + 1), Some("depth"));
            assert_eq!(widened(&|it| it.budget.clear()), Some("budget"));
            assert_eq!(widened(&|it| it.budget.values_mut().for_each(|n| *n += 1)), Some("budget"));
            assert_eq!(widened(&|it| it.deadline_ms = None), Some("deadline"));
            assert_eq!(widened(&|it| it.deadline_ms = Some(100)), Some("deadline"));
            assert_eq!(widened(&|it| it.labels.clear()), Some("labels"));
            assert_eq!(widened(&|it| it.origin.subject.clear()), Some("origin"));
            assert_eq!(widened(&|it| drop(it.path.remove(0))), Some("path"));
            let unlisted = ("hub", "z");
            assert_eq!(above.below(unlisted, &own.scope, 0).beyond(above, unlisted), Some("scope"));
            assert!(own.below(place, &own.scope, 0).beyond(&own, place).is_some());
            chain.push(own);
        }
    }
}

/// Terms with so few values that any two are often in order.
fn small(random: &mut SmallRng) -> Terms {
    let limit = |random: &mut SmallRng| random.random_bool(0.6).then(|| random.random_range(0..2));
    Terms {
        depth: random.random_range(0..2),
        budget: ["a", "b"].iter().filter_map(|it| Some((it.to_string(), limit(random)?))).collect(),
        deadline_ms: limit(random),
        labels: ["a", "b"].into_iter().filter(|_| random.random()).map(String::from).collect(),
        ..first(random)
    }
}

/// For each thing that a task might do, whether the terms let it.
fn permitted(terms: &Terms) -> Vec<bool> {
    let limits = [terms.budget.get("a"), terms.budget.get("b"), terms.deadline_ms.as_ref()];
    let spending = (0..3).flat_map(|used| limits.map(|most| most.is_none_or(|most| used <= *most)));
    let unlabelled = ["a", "b"].map(|label| !terms.labels.contains(label));
    spending.chain(unlabelled).chain([terms.depth > 0]).collect()
}

#[test]
fn any_terms_go_beyond_others_exactly_when_they_permit_something_more() {
    let mut random = SmallRng::seed_from_u64(11);
    let mut outcomes = [0; 2];
    for _ in 0..5000 {
        let (mut own, mut above) = (small(&mut random), small(&mut random));
        above.scope.extend(own.scope.iter().cloned().chain(["a".into()]));
        own.path.push(Terms::place("hub", "a"));
        let more = permitted(&own).iter().zip(&permitted(&above)).any(|(own, above)| own > above);
        assert_eq!(own.beyond(&above, ("hub", "a")).is_some(), more, "{own:?} under {above:?}");
        outcomes[usize::from(more)] += 1;
    }
    assert!(outcomes.iter().all(|count| *count > 300), "too one-sided: {outcomes:?}");
}
