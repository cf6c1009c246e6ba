//! The store's own tests. Each runs on SQLite, and on the PostgreSQL in LAZARET_TEST_POSTGRES.

use std::time::Duration;

use chrono::TimeDelta;
use futures_util::future::try_join_all;
use lazaret_identity::SingleUse;
use lazaret_provenance::Hash;

use super::*;
use crate::log::Event;

/// An empty store, and two hubs' ways into it. On SQLite those are one.
struct Fresh {
    location: Location,
    hubs: [Store; 2],
    _folder: tempfile::TempDir,
}

async fn open(location: &Location) -> Store {
    Store::open(location, Objects::default()).await.unwrap()
}

async fn sqlite() -> Option<Fresh> {
    let _folder = tempfile::tempdir().unwrap();
    let location = Location::File(_folder.path().join("db"));
    let store = open(&location).await;
    Some(Fresh { location, hubs: [store.clone(), store], _folder })
}

async fn postgres() -> Option<Fresh> {
    let Ok(url) = std::env::var("LAZARET_TEST_POSTGRES") else {
        assert!(std::env::var_os("CI").is_none(), "this test needs LAZARET_TEST_POSTGRES");
        // Past the test runner, which would hide it.
        let notice = b"SKIPPED: this test needs PostgreSQL, which interop-tests/run starts\n";
        std::io::Write::write_all(&mut std::io::stderr(), notice).unwrap();
        return None;
    };
    let at = |url: &str| Location::Postgres(Server::parse(url).unwrap());
    let name = format!("store_{}", uuid::Uuid::new_v4().simple());
    at(&url).connect().await.unwrap().script(&format!("CREATE DATABASE {name}")).await.unwrap();
    let location = at(&url.replace("/postgres?", &format!("/{name}?")));
    // Replicas may find it empty together.
    let hubs = tokio::join!(open(&location), open(&location)).into();
    Some(Fresh { location, hubs, _folder: tempfile::tempdir().unwrap() })
}

macro_rules! on {
    ($database:ident: $($test:ident),+) => {$(
        #[tokio::test]
        async fn $test() {
            if let Some(fresh) = super::$database().await {
                super::$test(fresh).await;
            }
        }
    )+};
    (both $($test:ident),+; postgres $($shared:ident),+) => {
        mod on_sqlite { on!(sqlite: $($test),+); }
        mod on_postgres { on!(postgres: $($test),+, $($shared),+); }
    };
}

on! {
    both
    each_thing_is_spent_by_one_of_the_requests_that_come_together,
    what_is_spent_stays_so_through_indexing_failure_and_restart,
    a_nonce_works_once_for_its_caller_while_in_date,
    one_credentials_delegates_leave_room_for_others,
    a_rate_is_not_overrun_by_requests_that_come_together,
    a_join_token_lets_in_only_as_many_as_it_has_uses,
    one_of_two_checkpoints_for_the_same_entries_is_stored,
    an_operation_that_fails_leaves_no_row_and_no_entry,
    a_copy_knows_every_table;
    postgres
    a_replica_that_has_been_given_up_commits_nothing,
    a_replica_that_has_not_heard_from_the_database_admits_nobody
}

fn entry() -> Entry {
    Event::RefusalsSkipped { count: 0 }.entry().unwrap()
}

async fn run(store: &Store, statement: &'static str) -> Result<bool> {
    store.change_all(Reach::Cluster, vec![query(statement, ())], None).await
}

async fn each_thing_is_spent_by_one_of_the_requests_that_come_together(fresh: Fresh) {
    let (hubs, until) = (&fresh.hubs, Utc::now());
    let spend = |hub: usize, names: &str| {
        hubs[hub].spend(names.bytes().map(|name| SingleUse::new(&[name], until)).collect())
    };
    let together = try_join_all(["a", "b", "a", "cb", "de"].map(|names| spend(0, names)));
    assert_eq!(together.await.unwrap(), [true, true, false, false, true]);
    for name in ["f", "g", "h", "i", "j", "k"] {
        let (here, there) = tokio::try_join!(spend(0, name), spend(1, name)).unwrap();
        assert_ne!(here, there);
    }
    hubs[0].forget_stale(until + single_use::MARGIN).await.unwrap();
    assert!(!spend(1, "e").await.unwrap());
}

async fn what_is_spent_stays_so_through_indexing_failure_and_restart(fresh: Fresh) {
    let (store, until, many) = (&fresh.hubs[0], Utc::now(), spent::MOST_LATELY);
    let one = |number: usize| vec![SingleUse::new(&number.to_le_bytes(), until)];
    assert!(store.spend((0..many).flat_map(one).collect()).await.unwrap());
    assert!(!store.spend(one(0)).await.unwrap());
    assert!(store.is_shared() || !run(store, "DELETE FROM spent_lately").await.unwrap());
    assert!(!store.spend([one(many + 3), one(many + 3)].concat()).await.unwrap());
    assert!(store.spend(one(many)).await.unwrap());

    run(store, "ALTER TABLE spent RENAME TO gone").await.unwrap();
    assert!(store.spend(one(many + 1)).await.is_err());
    run(store, "ALTER TABLE gone RENAME TO spent").await.unwrap();
    assert!(!store.spend(one(many)).await.unwrap());
    assert!(store.spend(one(many + 1)).await.unwrap());

    let store = open(&fresh.location).await;
    let again = [0, many, many + 1, many + 2].map(|number| store.spend(one(number)));
    assert_eq!(try_join_all(again).await.unwrap(), [false, false, false, true]);
}

async fn a_nonce_works_once_for_its_caller_while_in_date(fresh: Fresh) {
    let ([here, there], now) = (&fresh.hubs, Utc::now());
    let later = now + TimeDelta::minutes(1);
    here.issue_nonce("n".into(), "alice".into(), later).await.unwrap();
    here.forget_stale(now).await.unwrap();
    let spend = |caller: &str, at| there.spend_nonce("n".into(), caller.into(), at);
    assert!(!spend("bob", now).await.unwrap());
    assert!(!spend("alice", later).await.unwrap());
    assert!(spend("alice", now).await.unwrap());
    assert!(!spend("alice", now).await.unwrap());
}

async fn one_credentials_delegates_leave_room_for_others(fresh: Fresh) {
    let lodge = |holder: u32, first: &str| {
        let (store, name) = (&fresh.hubs[holder as usize % 2], holder.to_string());
        store.lodge(name, "acme".into(), first.into(), String::new(), Utc::now(), entry())
    };
    let all = try_join_all((0..=lodged::MOST_DELEGATED).map(|holder| lodge(holder, "rogue")));
    let all = all.await.unwrap();
    assert_eq!(all.iter().filter(|lodged| !**lodged).count(), 1);
    let admitted = all.iter().position(|lodged| *lodged).unwrap() as u32;
    assert!(lodge(admitted, "rogue").await.unwrap());
    assert!(lodge(lodged::MOST, "other").await.unwrap());
}

async fn a_rate_is_not_overrun_by_requests_that_come_together(fresh: Fresh) {
    let span = Span::Every(Duration::from_hours(1));
    let rate = Allowance { name: "rate".into(), most: 25, span };
    let all = fresh.hubs.iter().cycle().take(80).map(|hub| hub.count_request(vec![rate.clone()]));
    let refusals = try_join_all(all).await.unwrap();
    assert_eq!(refusals.iter().filter(|refusal| refusal.is_none()).count(), 25);
}

async fn a_join_token_lets_in_only_as_many_as_it_has_uses(fresh: Fresh) {
    let (token, joined) = (Hash::of(&[b"token"]), Utc::now());
    fresh.hubs[0].add_join_token(token, 2, joined + TimeDelta::hours(1), entry()).await.unwrap();
    let join = |number: u8| {
        let (name, key) = (number.to_string(), vec![number]);
        let worker = StoredWorker { name, key, duty: Duty::Active, joined };
        fresh.hubs[usize::from(number % 2)].add_worker(token, worker, entry())
    };
    try_join_all((0..8).map(join)).await.unwrap();
    assert_eq!(fresh.hubs[1].workers().await.unwrap().len(), 2);
}

async fn one_of_two_checkpoints_for_the_same_entries_is_stored(fresh: Fresh) {
    try_join_all(fresh.hubs.iter().map(|hub| hub.log(entry()))).await.unwrap();
    let (mut ids, hashes): (Vec<_>, Vec<_>) =
        fresh.hubs[0].unplaced_entries(9).await.unwrap().into_iter().unzip();
    let head =
        |text: &str| Head { origin: "o".into(), size: 2, edge: vec![], checkpoint: text.into() };
    assert!(fresh.hubs[0].place_entries(None, ids.clone(), head("first")).await.unwrap());
    ids.reverse();
    assert!(!fresh.hubs[1].place_entries(None, ids, head("fork")).await.unwrap());
    assert_eq!(fresh.hubs[1].log_head().await.unwrap().unwrap().checkpoint, "first");
    let leaves = fresh.hubs[1].leaves(0..9).await.unwrap();
    assert_eq!(leaves.iter().map(|leaf| leaf.hash).collect::<Vec<_>>(), hashes);
    assert!(fresh.hubs[1].unplaced_entries(9).await.unwrap().is_empty());
}

async fn an_operation_that_fails_leaves_no_row_and_no_entry(fresh: Fresh) {
    let store = &fresh.hubs[0];
    let add = |times: &[i64]| {
        let rows = times.iter().map(|time| query("INSERT INTO restores VALUES (?)", (*time,)));
        store.change_all(Reach::Own, rows.collect(), Some(entry()))
    };
    let (first, twice, last) = tokio::join!(add(&[1]), add(&[2, 2]), add(&[3]));
    // On SQLite, those that share its transaction fail with it.
    assert!(twice.is_err() && (!store.is_shared() || (first.is_ok() && last.is_ok())));
    let done: Vec<_> = [first.map(|_| 1), last.map(|_| 3)].into_iter().flatten().collect();
    let rows = store.readers.all::<i64>(query("SELECT * FROM restores ORDER BY 1", ()));
    assert_eq!(rows.await.unwrap(), done);
    assert_eq!(store.unplaced_entries(9).await.unwrap().len(), done.len());
}

async fn a_copy_knows_every_table(fresh: Fresh) {
    let listing = match fresh.location.is_shared() {
        false => "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'",
        true => "SELECT CAST(tablename AS TEXT) FROM pg_tables WHERE schemaname = 'public'",
    };
    let mut tables: Vec<String> = fresh.hubs[0].readers.all(query(listing, ())).await.unwrap();
    assert!(tables.len() > copy::TABLES.len());
    let apart = ["log_entries", "log_leaves", "log_unplaced", "spent_lately"];
    let of_one_cluster = ["format", "replicas", "editions", "homes", "garbage", "submitted_code"];
    let known = copy::TABLES.iter().map(|(name, ..)| *name).chain(apart).chain(of_one_cluster);
    known.for_each(|name| tables.retain(|table| table != name));
    assert_eq!(tables, [""; 0]);
}

async fn join(store: &Store, id: &str, lease: Duration) {
    let applicant = Applicant { id: id.into(), place: id.into(), name: id.into(), lease };
    assert_eq!(store.join(applicant).await.unwrap(), None);
}

async fn a_replica_that_has_been_given_up_commits_nothing(fresh: Fresh) {
    let [lapsed, other] = &fresh.hubs;
    join(lapsed, "lapsed", Duration::ZERO).await;
    join(other, "other", Duration::from_hours(1)).await;
    assert_eq!(lapsed.remove_lapsed().await.unwrap(), []);
    lapsed.log(entry()).await.unwrap();
    assert_eq!(other.remove_lapsed().await.unwrap()[0].0, "lapsed");
    assert!(lapsed.log(entry()).await.is_err() && lapsed.fenced().is_cancelled());
    lapsed.renew(None, 0).await.unwrap();
    assert_eq!(other.replicas().await.unwrap().len(), 1);
    assert_eq!(other.unplaced_entries(9).await.unwrap().len(), 1);
}

async fn a_replica_that_has_not_heard_from_the_database_admits_nobody(fresh: Fresh) {
    let (store, now) = (&fresh.hubs[0], tokio::time::Instant::now());
    join(store, "one", Duration::from_hours(1)).await;
    store.confirm(now - Duration::from_secs(2));
    assert!(!store.is_current() && store.current().await.is_err());
    let (waited, ()) =
        tokio::join!(store.current(), async { store.confirm(now + Duration::from_hours(1)) });
    waited.unwrap();
}
