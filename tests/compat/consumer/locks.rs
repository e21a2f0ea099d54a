use std::collections::{BTreeSet, HashSet};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use yfs::ErrorKind;
use yfs::lock::{
    Client, Finished, Guard, LockStatus, MAX_LABEL_BYTES, MAX_NAME_BYTES, Metrics, Mode, Name, Party,
    PartyKind, Query, RequestId, Server, Token,
};

use super::{PATIENCE, is_copy, is_handle, is_unwind_safe, is_value, round_trip};

fn connect(server: &Server, options: &str) -> yfs::Result<Client> {
    Client::connect(&format!("{}?lease=100s&timeout=90s&{options}", server.address()))
}

fn next_result(client: &Client) -> yfs::Result<(RequestId, yfs::Result<Token>)> {
    let _: BorrowedFd<'_> = client.fd()?;
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(Finished { request, result, .. }) = client.next()? {
            return Ok((request, result));
        }
        assert!(Instant::now() < deadline, "no acquire finished");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn names_and_modes_are_plain_values() {
    is_value::<(Name, Mode, RequestId, Query, LockStatus, Party, PartyKind, Metrics)>();
    is_copy::<(Mode, RequestId, PartyKind)>();
    const _: () = assert!(MAX_NAME_BYTES >= 1024usize && MAX_LABEL_BYTES >= 256usize);

    let names = [Name::from(42), Name::from("42"), Name::from(String::from("42")), Name::from(&b"42"[..])];
    assert_eq!((BTreeSet::from(names.clone()).len(), HashSet::from(names.clone()).len()), (1, 1));
    assert_eq!((names[0].as_bytes(), &*names[0].to_string()), (&b"42"[..], "42"));
    for mode in [Mode::Exclusive, Mode::Shared] {
        let number = match mode {
            Mode::Exclusive => 0,
            Mode::Shared => 1,
        };
        assert_eq!(mode as u8, number);
        round_trip((Name::from("a"), mode));
    }
    let kinds = [PartyKind::Leased, PartyKind::Unleased, PartyKind::Classic, PartyKind::BeforeRestart];
    assert_eq!(kinds.map(|kind| kind as u8), [0, 1, 2, 3]);
    round_trip(kinds.to_vec());
}

#[test]
fn locks_are_taken_checked_and_released() -> yfs::Result<()> {
    is_handle::<(Client, Server, Guard<'static>, Finished)>();
    is_unwind_safe::<Finished>();
    let server: Server = Server::listen("127.0.0.1:0")?;
    let (client, name) = (connect(&server, "")?, Name::from("a"));
    assert_eq!(client.loss_margin(), Duration::from_secs(20));

    let guard: Guard<'_> = client.lock("a")?;
    let token: u64 = guard.token();
    guard.check()?;
    client.check(&name, token)?;
    assert_eq!(client.token(&name)?, token);
    assert!(format!("{guard:?}").contains(&token.to_string()));
    guard.release()?;

    let kept: Token = client.acquire(&[(name.clone(), Mode::Shared)], PATIENCE)?.keep();
    assert!(kept > token);
    client.release(&[name], Some(kept))?;
    assert_eq!(client.stat(0u64)?, 2u64);
    client.close();
    Ok(())
}

#[test]
fn an_event_loop_starts_and_cancels_acquires() -> yfs::Result<()> {
    let rpc = yfs::rpc::Server::listen("127.0.0.1:0")?;
    let server = Server::attach(&rpc, "")?;
    assert_eq!(server.port(), rpc.port());
    let (client, wanted) = (connect(&server, "")?, [(Name::from("a"), Mode::Exclusive)]);
    let first: RequestId = client.start(&wanted, Duration::MAX)?;
    assert!(matches!(next_result(&client)?, (request, Ok(_)) if request == first));

    let second = client.start(&wanted, Duration::MAX)?;
    client.cancel_request(second)?;
    assert_eq!(next_result(&client)?.0, second);
    let third = client.start(&wanted, Duration::MAX)?;
    client.cancel(&wanted[0].0)?;
    assert_eq!(next_result(&client)?.0, third);
    assert_eq!(HashSet::from([first, second, third]).len(), 3);
    let nothing: Option<Finished> = client.next()?;
    assert_eq!(format!("{nothing:?}"), "None");
    Ok(())
}

#[test]
fn callbacks_hear_of_a_return_and_of_a_break() -> yfs::Result<()> {
    let server = Server::listen("127.0.0.1:0")?;
    let (caching, other) = (connect(&server, "cache=on")?, connect(&server, "")?);
    let ((returned, returns), (lost, losses)) = (channel(), channel());
    caching.on_return(move |name: &Name, token: Token| _ = returned.send((name.clone(), token)))?;
    other.on_loss(move |name: &Name, token: Token| _ = lost.send((name.clone(), token)))?;

    let cached = caching.lock("a")?.token();
    let guard = other.lock("a")?;
    assert_eq!(returns.recv_timeout(PATIENCE), Ok(("a".into(), cached)));
    caching.break_lock(&"a".into())?;
    assert_eq!(losses.recv_timeout(PATIENCE), Ok(("a".into(), guard.token())));
    assert_eq!(guard.release().unwrap_err().kind(), ErrorKind::Lost);
    Ok(())
}

#[test]
fn an_operator_reads_the_status() -> yfs::Result<()> {
    let server = Server::listen("127.0.0.1:0")?;
    let client = connect(&server, "label=report")?;
    let guard = client.lock("b")?;
    let mut query = Query::default();
    (query.name, query.after, query.contended) = (None::<Name>, Some(Name::from("a")), false);
    let page: Vec<LockStatus> = client.status(&query)?;
    assert_eq!((page.len(), client.status(&Query::named("b"))?.len()), (1, 1));
    round_trip((query, page[0].clone(), page[0].holders[0].clone()));

    let LockStatus { name, holders, waiters, holder_count, waiter_count, .. } = page[0].clone();
    assert_eq!(
        (name, waiters, holder_count, waiter_count),
        (Name::from("b"), Vec::<Party>::new(), 1u64, 0u64)
    );
    let Party { client, kind, address, host, pid, label, mode, age, token, cached, breaking, .. } =
        holders[0].clone();
    let _: (u64, Vec<u8>, Duration) = (client, host, age);
    assert_eq!(
        (kind, mode, token, cached, breaking),
        (PartyKind::Leased, Mode::Exclusive, guard.token(), false, false)
    );
    assert_eq!((address, pid, label), (String::from("127.0.0.1"), std::process::id(), b"report".to_vec()));
    Ok(())
}

#[test]
fn a_server_counts() -> yfs::Result<()> {
    let server = Server::listen("127.0.0.1:0")?;
    let client = connect(&server, "")?;
    let _guard = client.lock("a")?;
    let metrics: Metrics = server.metrics()?;
    assert_ne!(metrics, Metrics::default());
    assert_eq!([metrics.active, metrics.recovering, metrics.store_failing], [true, false, false]);
    assert_eq!([metrics.grants, metrics.sessions, metrics.held_locks], [1u64; 3]);
    assert_eq!([metrics.expiries, metrics.breaks, metrics.waiters], [0u64; 3]);
    let _: [u64; 4] = [metrics.waits, metrics.duplicates, metrics.connections, metrics.wait_time_count];
    let _: (Duration, Vec<(Duration, u64)>) = (metrics.wait_time_total, metrics.wait_time_buckets);
    Ok(())
}
