//! Order, quotas, limits and cancellation.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Waker};
use std::time::Duration;

use lazaret_vfio::{Lease, Rules, State};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::time::{Instant, sleep};

use crate::machine::{A, B, C, D, Machine};
use crate::{Waiter, addresses, at, refusal, request, served, settle, state, take, wait_for};

fn quotas(per_agent: Option<usize>, per_partner: Option<usize>) -> Rules {
    let mut rules = Rules::default();
    (rules.per_agent, rules.per_partner) = (per_agent, per_partner);
    rules
}

#[tokio::test(start_paused = true)]
async fn a_large_request_is_not_overtaken_and_holds_nothing_while_it_waits() {
    let machine = Machine::new();
    let hub = machine.hub(&[A, B], Rules::default());
    let first = take(&hub, 1, "a").await;
    let large = wait_for(&hub, 2, "b").await;
    let small = wait_for(&hub, 1, "c").await;
    assert!(hub.try_lease(request(1, "d")).await.unwrap().is_none());
    take(&machine.hub(&[B], Rules::default()), 1, "another process").await;
    drop(first);
    let large = served(large).await;
    assert_eq!(addresses(&large), [at(A), at(B)]);
    assert!(!small.is_finished());
    drop(large);
    served(small).await;
}

#[tokio::test(start_paused = true)]
async fn a_request_over_a_quota_holds_up_only_those_who_share_it() {
    for (rules, [holder, large, small, other]) in [
        (quotas(Some(2), None), ["a", "a", "a@p", "b"]),
        (quotas(None, Some(2)), ["a@p", "b@p", "c@p", "a@q"]),
    ] {
        let machine = Machine::new();
        let hub = machine.hub(&[A, B, C, D], rules);
        let held = take(&hub, 1, holder).await;
        let large = wait_for(&hub, 2, large).await;
        let small = wait_for(&hub, 1, small).await;
        let _other = take(&hub, 1, other).await;
        assert!(!large.is_finished() && !small.is_finished());
        drop(held);
        let large = served(large).await;
        assert!(!small.is_finished());
        drop(large);
        served(small).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_can_never_fit_is_refused_at_once() {
    let machine = Machine::new();
    let hub = machine.hub(&[A, B, C], quotas(Some(2), Some(1)));
    let start = Instant::now();
    assert_eq!(refusal(&hub, 0, "a").await, "gpu_none_requested");
    assert_eq!(refusal(&hub, usize::MAX, "a").await, "gpu_too_many");
    assert_eq!(refusal(&hub, 3, "a").await, "gpu_over_quota");
    assert_eq!(refusal(&hub, 2, "a@p").await, "gpu_over_quota");
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded_in_length_and_in_time() {
    let (machine, mut rules) = (Machine::new(), Rules::default());
    (rules.queue, rules.wait) = (1, Duration::from_secs(3));
    let hub = machine.hub(&[A], rules);
    let _held = take(&hub, 1, "a").await;
    let start = Instant::now();
    let waiter = wait_for(&hub, 1, "b").await;
    assert_eq!(refusal(&hub, 1, "c").await, "gpu_queue_full");
    assert_eq!(waiter.await.unwrap().unwrap_err().code(), "gpu_wait_timed_out");
    assert_eq!(start.elapsed().as_secs(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_waiter_makes_way() {
    let machine = Machine::new();
    let hub = machine.hub(&[A, B], Rules::default());
    let _held = take(&hub, 1, "a").await;
    let large = wait_for(&hub, 2, "b").await;
    let small = wait_for(&hub, 1, "c").await;
    large.abort();
    served(small).await;
}

#[tokio::test(start_paused = true)]
async fn cancelling_at_any_step_leaves_nothing_held() {
    let machine = Machine::new();
    let hub = machine.hub(&[A], quotas(Some(1), None));
    for (polls, lets_the_step_end) in [(1, false), (1, true), (2, false), (2, true)] {
        let mut lease = Box::pin(hub.lease(request(1, "a")));
        for poll in 1..=polls {
            if lease.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                break;
            }
            if poll < polls || lets_the_step_end {
                settle().await;
            }
        }
        drop(lease);
        settle().await;
        assert_eq!(state(&hub, A), State::Free);
        take(&hub, 1, "a").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_notices_a_release_by_another_process() {
    let machine = Machine::new();
    let [one, other] = [(); 2].map(|()| machine.hub(&[A], Rules::default()));
    let held = take(&one, 1, "a").await;
    let waiter = wait_for(&other, 1, "b").await;
    sleep(Duration::from_secs(2)).await;
    assert!(!waiter.is_finished());
    drop(held);
    sleep(Duration::from_millis(300)).await;
    served(waiter).await;
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_leases_and_their_quotas_and_reconsiders_waiters() {
    let (machine, rules) = (Machine::new(), quotas(Some(2), None));
    let hub = machine.hub(&[A, B], rules);
    let _held = take(&hub, 2, "a").await;
    let waiter = wait_for(&hub, 1, "b").await;
    hub.configure(&[at(C), at("66:00.0")], Rules::default()).unwrap_err();
    assert!(hub.capacity() == 2 && !machine.was_reset(C));

    hub.configure(&[at(C), at(D)], rules).unwrap();
    let _served = served(waiter).await;
    assert!(hub.try_lease(request(1, "a")).await.unwrap().is_none());
    let large = wait_for(&hub, 2, "c").await;
    hub.configure(&[at(C)], rules).unwrap();
    assert_eq!(large.await.unwrap().unwrap_err().code(), "gpu_too_many");
}

#[tokio::test(start_paused = true)]
async fn whatever_happens_no_device_is_in_two_leases_and_quotas_hold() {
    const TENANTS: [&str; 5] = ["a@p", "a@q", "b@p", "c@p", "c"];
    for seed in 0..6 {
        let mut random = SmallRng::seed_from_u64(seed);
        let (machine, rules) = (Machine::new(), quotas(Some(2), Some(2)));
        let hubs = [machine.hub(&[A, B, C, D], rules), machine.hub(&[B, C, D], rules)];
        let mut waiters: Vec<(usize, &str, Waiter)> = Vec::new();
        let mut leases: Vec<(usize, &str, Lease)> = Vec::new();
        let mut granted = 0;
        for _ in 0..200 {
            let (hub, who) = (random.random_range(0..2), TENANTS[random.random_range(0..5)]);
            match random.random_range(0..10) {
                0..4 => {
                    let count = random.random_range(1..=2);
                    waiters.push((hub, who, wait_for(&hubs[hub], count, who).await));
                }
                4..7 if !leases.is_empty() => {
                    drop(leases.remove(random.random_range(0..leases.len())));
                }
                7 if !waiters.is_empty() => {
                    waiters.remove(random.random_range(0..waiters.len())).2.abort();
                }
                8 => {
                    let devices = [A, B, C, D].map(at);
                    hubs[hub].configure(&devices[random.random_range(0..3)..], rules).unwrap();
                }
                _ => sleep(Duration::from_millis(300)).await,
            }
            settle().await;
            for (hub, who, waiter) in waiters.extract_if(.., |(.., waiter)| waiter.is_finished()) {
                leases.push((hub, who, waiter.await.unwrap().unwrap()));
                granted += 1;
            }

            let (mut out, mut held) = (BTreeSet::new(), BTreeMap::new());
            for (hub, who, lease) in &leases {
                assert!(addresses(lease).into_iter().all(|gpu| out.insert(gpu)), "seed {seed}");
                for account in who.split('@') {
                    *held.entry((hub, account)).or_insert(0) += lease.gpus().len();
                }
            }
            assert!(held.values().all(|count| *count <= 2), "seed {seed}: {held:?}");
        }
        assert!(granted > 20, "seed {seed} served only {granted}");

        // And nobody is left waiting for what is free.
        leases.clear();
        let finish = |(.., waiter): (_, _, Waiter)| {
            tokio::spawn(async { drop(waiter.await.unwrap().unwrap()) })
        };
        for task in waiters.into_iter().map(finish).collect::<Vec<_>>() {
            task.await.unwrap();
        }
    }
}
