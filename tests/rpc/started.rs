//! Calls that are started and collected later, and calls as futures.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use yfs::ErrorKind;
use yfs::rpc::{Client, Finished};

use crate::support::*;

fn is_readable(client: &Client, within: Duration) -> bool {
    let entry = PollFd::new(client.fd().unwrap(), PollFlags::POLLIN);
    poll(&mut [entry], PollTimeout::try_from(within).unwrap()).unwrap() == 1
}

/// As an event loop would.
fn collect(client: &Client) -> Finished {
    loop {
        assert!(is_readable(client, LONG), "the descriptor never became readable");
        if let Some(finished) = client.next().unwrap() {
            return finished;
        }
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return result,
            Poll::Pending => thread::park(),
        }
    }
}

/// Keeps 64 calls in flight beside a thread that blocks, and checks that each ran once.
fn pipeline(fixture: &Fixture) {
    const CALLS: i32 = 2000;
    let (client, mut pending) = (fixture.client(), BTreeMap::<_, Option<i32>>::new());
    thread::scope(|scope| {
        scope.spawn(|| (0..200).for_each(|_| assert_works(&client)));
        for number in 0..CALLS + 64 {
            if number >= 64 {
                let Finished { call, result, .. } = collect(&client);
                let value = result.unwrap().decode::<i32>().unwrap().value;
                assert!(pending.remove(&call).unwrap().is_none_or(|expected| value == expected));
            }
            if number < CALLS && number % 2 == 0 {
                pending.insert(client.start(INCREMENT, &number, LONG).unwrap(), Some(number + 1));
            } else if number < CALLS {
                pending.insert(client.start(COUNT, &(), LONG).unwrap(), None);
            }
        }
    });
    assert_eq!((fixture.runs(), pending.len()), (CALLS / 2, 0));
    assert!(!is_readable(&client, Duration::ZERO) && client.next().unwrap().is_none());
}

#[test]
fn many_calls_in_flight_each_end_once_with_their_own_result() {
    let directory = tempfile::tempdir().unwrap();
    pipeline(&Fixture::new());
    pipeline(&Fixture::at(&format!("unix:{}/socket", directory.path().display())));
}

#[test]
fn several_threads_may_collect_at_once_beside_threads_that_block() {
    const CALLS: usize = 20_000;
    let fixture = Fixture::new();
    let (client, collected) = (fixture.client(), AtomicUsize::new(0));
    let goes_on = || collected.load(Ordering::Relaxed) < CALLS;
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while goes_on() {
                    assert_works(&client);
                }
            });
            scope.spawn(|| {
                for _ in 0..4 {
                    client.start(INCREMENT, &1, LONG).unwrap();
                }
                while goes_on() {
                    assert!(is_readable(&client, LONG), "the descriptor never became readable");
                    while goes_on()
                        && let Some(finished) = client.next().unwrap()
                    {
                        assert_eq!(finished.result.unwrap().decode::<i32>().unwrap().value, 2);
                        collected.fetch_add(1, Ordering::Relaxed);
                        client.start(INCREMENT, &1, LONG).unwrap();
                    }
                }
            });
        }
    });
}

#[test]
fn under_loss_every_started_call_runs_exactly_once() {
    in_own_process("export RPC_LOSSY=2", || pipeline(&Fixture::new()));
}

#[test]
fn calls_are_sent_though_the_program_does_nothing_more() {
    let fixture = Fixture::new();
    let client = fixture.client();
    // The second round starts while results lie uncollected.
    for round in 1..=2 {
        for _ in 0..5 {
            client.start(COUNT, &(), LONG).unwrap();
        }
        wait_until(|| fixture.runs() == 5 * round);
        collect(&client).result.unwrap();
    }
}

#[test]
fn timeouts_and_redials_go_on_while_the_program_waits_and_say_whether_the_call_ran() {
    let fixture = Fixture::new();
    let client = fixture.client();
    let patient = client.start(HOLD, &(), LONG).unwrap();
    let held = fixture.next_held();
    client.start(HOLD, &(), SHORT).unwrap();
    assert_fails(collect(&client).result, ErrorKind::Timeout, "may have run");

    client.set_reachable(false).unwrap();
    client.start(COUNT, &(), SHORT).unwrap();
    assert_fails(collect(&client).result, ErrorKind::Unreachable, "cannot reach");
    held.reply(3, &());
    client.set_reachable(true).unwrap();
    let finished = collect(&client);
    assert_eq!((finished.call, finished.result.unwrap().status, fixture.runs()), (patient, 3, 0));
}

#[test]
fn a_cancel_ends_one_call_and_its_late_reply_answers_no_other() {
    let fixture = Fixture::new();
    let client = fixture.client();
    let cancelled = client.start(HOLD, &(), LONG).unwrap();
    let late = fixture.next_held();
    client.cancel_call(cancelled).unwrap();
    let next = client.start(HOLD, &(), LONG).unwrap();
    assert_fails(client.cancel_call(cancelled), ErrorKind::NotFound, "no such call");
    assert_fails(collect(&client).result, ErrorKind::Cancelled, "may have run");
    let wanted = fixture.next_held();
    late.reply(1, &());
    wanted.reply(2, &());
    let finished = collect(&client);
    assert_eq!((finished.call, finished.result.unwrap().status), (next, 2));

    client.set_reachable(false).unwrap();
    client.start(COUNT, &(), LONG).unwrap();
    client.cancel().unwrap();
    assert_fails(collect(&client).result, ErrorKind::Cancelled, "did not run");
}

#[test]
fn a_cancel_made_between_connections_reaches_the_server() {
    let fixture = Fixture::new();
    let client = fixture.client();
    let call = client.start(HOLD, &(), Duration::MAX).unwrap();
    let held = fixture.next_held();
    client.set_reachable(false).unwrap();
    client.cancel_call(call).unwrap();
    assert_fails(collect(&client).result, ErrorKind::Cancelled, "may have run");
    assert!(!held.is_abandoned());
    client.set_reachable(true).unwrap();
    wait_until(|| held.is_abandoned());
}

#[test]
fn the_bytes_of_started_calls_are_limited() {
    let fixture = Fixture::new();
    let (client, bulk) = (fixture.client(), vec![0u8; (8 << 20) - 28]);
    client.set_reachable(false).unwrap();
    let calls: Vec<_> = (0..128).map(|_| client.start(COUNT, &bulk, LONG).unwrap()).collect();
    assert_fails(client.start(COUNT, &(), LONG), ErrorKind::Limit, "1024 MiB");
    client.cancel_call(calls[0]).unwrap();
    client.start(COUNT, &(), LONG).unwrap();
}

#[test]
fn the_bytes_of_uncollected_results_are_limited() {
    const BULK: u32 = 40;
    let fixture = Fixture::new();
    fixture.server.register_inline(BULK, |call| call.reply_bytes(0, vec![0; 8 << 20])).unwrap();
    let client = fixture.client();
    for _ in 0..128 {
        client.start(BULK, &(), LONG).unwrap();
        // Its reply comes after the bulky one.
        assert_works(&client);
    }
    assert_fails(client.start(COUNT, &(), LONG), ErrorKind::Limit, "1024 MiB");
    assert_eq!(collect(&client).result.unwrap().value.len(), 8 << 20);
    client.start(COUNT, &(), LONG).unwrap();
}

#[test]
fn uncollected_results_count_towards_the_limit() {
    let fixture = Fixture::new();
    let client = fixture.client();
    client.set_reachable(false).unwrap();
    for _ in 0..65_536 {
        client.cancel_call(client.start(COUNT, &(), LONG).unwrap()).unwrap();
    }
    assert_fails(client.start(COUNT, &(), LONG), ErrorKind::Limit, "uncollected");
    collect(&client);
    client.start(COUNT, &(), LONG).unwrap();
}

#[test]
fn started_calls_follow_a_server_that_restarts() {
    let directory = tempfile::tempdir().unwrap();
    let address = format!("unix:{}/socket", directory.path().display());
    let old = Fixture::at(&address);
    let client = Client::connect(&format!("{address}?rebind=on"), LONG).unwrap();
    drop(old);
    for _ in 0..3 {
        client.start(COUNT, &(), LONG).unwrap();
    }
    let new = Fixture::at(&address);
    for _ in 0..3 {
        collect(&client).result.unwrap();
    }
    assert_eq!(new.runs(), 3);
}

#[test]
fn futures_run_together_and_end_in_any_order() {
    let fixture = Fixture::new();
    let client = fixture.client();
    let slow = client.call_async::<String>(HOLD, &(), LONG);
    let quick: Vec<_> = (0..100).map(|number| client.call_async::<i32>(INCREMENT, &number, LONG)).collect();
    for (number, future) in quick.into_iter().enumerate().rev() {
        assert_eq!(block_on(future).unwrap().value, number as i32 + 1);
    }
    let held = fixture.next_held();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| block_on(slow));
        assert_fails(block_on(client.call_async::<()>(HOLD, &(), SHORT)), ErrorKind::Timeout, "no reply");
        held.reply(0, "late");
        assert_eq!(waiting.join().unwrap().unwrap().value, "late");
    });
    assert_fails(block_on(client.call_async::<()>(1, &(), LONG)), ErrorKind::Invalid, "reserved");
    assert!(client.next().unwrap().is_none());
}

#[test]
fn a_dropped_future_is_not_sent_later() {
    let fixture = Fixture::new();
    let client = fixture.client();
    client.set_reachable(false).unwrap();
    drop(client.call_async::<i32>(COUNT, &(), LONG));
    client.set_reachable(true).unwrap();
    assert_eq!(block_on(client.call_async::<i32>(COUNT, &(), LONG)).unwrap().value, 1);
    assert_eq!(fixture.runs(), 1);
}
