//! The futures, on an executor of a few lines.

use std::pin::{Pin, pin};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use yfs::ErrorKind;
use yfs::lock::{Client, Mode, Query, Request, Server, Watch};

const PATIENCE: Duration = Duration::from_secs(60);

struct Bell(Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

fn bell() -> (Waker, Receiver<()>) {
    let (sender, rung) = channel();
    (Arc::new(Bell(sender)).into(), rung)
}

fn poll<F: Future>(future: Pin<&mut F>, waker: &Waker) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(waker))
}

/// `Send`, as a runtime with several threads demands.
pub fn block_on<F: Future + Send>(future: F) -> F::Output {
    let (mut future, (waker, rung)) = (pin!(future), bell());
    loop {
        match poll(future.as_mut(), &waker) {
            Poll::Ready(output) => return output,
            Poll::Pending => rung.recv_timeout(PATIENCE).expect("the future was never woken"),
        }
    }
}

fn clients(options: &str) -> (Server, Client, Client) {
    let server = Server::listen("0").unwrap();
    let [a, b] =
        [options, ""].map(|options| Client::connect(&format!("{}?{options}", server.address())).unwrap());
    (server, a, b)
}

fn exclusive(timeout: Duration) -> Request {
    Request::new().lock("a", Mode::Exclusive).timeout(timeout)
}

#[test]
fn a_future_waits_its_turn_and_wakes_the_latest_waker() {
    let (_server, client, other) = clients("");
    let held = other.lock("a").unwrap();
    let refusal = block_on(client.request_async(&exclusive(Duration::from_millis(20)))).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Retry);
    let mut waiting = pin!(client.lock_async("a"));
    assert!(poll(waiting.as_mut(), Waker::noop()).is_pending());
    let (waker, rung) = bell();
    assert!(poll(waiting.as_mut(), &waker).is_pending());
    let token = held.token();
    drop(held);
    rung.recv_timeout(PATIENCE).unwrap();
    let guard = block_on(waiting).unwrap();
    assert!(guard.token() > token && guard.check().is_ok() && client.next().unwrap().is_none());
    block_on(guard.release()).unwrap();
    drop(other.request(&exclusive(Duration::ZERO)).unwrap());
}

#[test]
fn dropped_at_any_point_it_leaves_nothing_held() {
    for options in ["", "cache=on", "release=async"] {
        let (_server, client, other) = clients(options);
        for round in 0..200 {
            let held = (round % 2 == 0).then(|| other.lock("a").unwrap());
            // A minimum hold would outlast the test, unless the unused grant is declined.
            let request = exclusive(Duration::MAX).at_least(if round % 3 == 0 {
                10 * PATIENCE
            } else {
                Duration::ZERO
            });
            let (mut future, (waker, rung)) = (Box::pin(client.request_async(&request)), bell());
            if let Poll::Ready(guard) = poll(future.as_mut(), &waker) {
                client.decline(&["a".into()], guard.unwrap().keep()).unwrap();
            } else {
                drop(held);
                let _ = rung.recv_timeout(Duration::from_micros(round * round / 20));
            }
            drop(future);
            drop(other.request(&exclusive(PATIENCE)).unwrap());
        }
    }
}

#[test]
fn a_guard_or_its_release_may_be_dropped() {
    let (_server, client, other) = clients("");
    for polls in 0..3 {
        let guard = block_on(client.lock_async("a")).unwrap();
        if polls > 0 {
            let mut release = pin!(guard.release());
            if polls > 1 {
                let _ = poll(release.as_mut(), Waker::noop());
            }
        } else {
            drop(guard);
        }
        drop(other.request(&exclusive(PATIENCE)).unwrap());
    }
}

#[test]
fn a_release_reports_a_loss_and_leaves_a_flush_to_another_thread() {
    let (_server, client, other) = clients("cache=on");
    let (sender, flushes) = channel();
    client.on_return(move |_, _| _ = sender.send(std::thread::current().id())).unwrap();
    let request = exclusive(PATIENCE).value("never cached");
    block_on(block_on(client.request_async(&request)).unwrap().release()).unwrap();
    assert_ne!(flushes.recv_timeout(PATIENCE).unwrap(), std::thread::current().id());

    let guard = block_on(client.request_async(&request)).unwrap();
    other.break_lock(&"a".into()).unwrap();
    assert_eq!(block_on(guard.release()).unwrap_err().kind(), ErrorKind::Lost);
}

#[test]
fn a_dropped_watch_loses_no_change() {
    let (_server, client, other) = clients("");
    let mut watch = Watch::new("a");
    assert_eq!(block_on(client.next_leader_async(&mut watch, PATIENCE)), Ok(None));
    let (mut future, (waker, rung)) = (Box::pin(client.next_leader_async(&mut watch, PATIENCE)), bell());
    assert!(poll(future.as_mut(), &waker).is_pending());
    let guard = other.request(&exclusive(PATIENCE).value("here")).unwrap();
    rung.recv_timeout(PATIENCE).unwrap();
    drop(future);
    let leader = block_on(client.next_leader_async(&mut watch, PATIENCE)).unwrap().unwrap();
    assert_eq!((leader.token, leader.value), (guard.token(), b"here".into()));

    assert!(poll(pin!(client.next_leader_async(&mut watch, PATIENCE)), Waker::noop()).is_pending());
    drop(guard);
    assert_eq!(block_on(client.next_leader_async(&mut watch, PATIENCE)), Ok(None));
}

#[test]
fn a_waker_may_use_the_client_and_a_close_wakes_it() {
    struct Asks(Arc<Client>, Mutex<Sender<bool>>);
    impl Wake for Asks {
        fn wake(self: Arc<Self>) {
            let _ = self.1.lock().unwrap().send(self.0.status(&Query::default()).is_ok());
        }
    }
    let (_server, client, other) = clients("");
    let (client, (sender, asked)) = (Arc::new(client), channel());
    let waker = Arc::new(Asks(client.clone(), sender.into())).into();
    let held = other.lock("a").unwrap();
    let [mut first, mut second] = [(); 2].map(|()| Box::pin(client.lock_async("a")));
    assert!(poll(first.as_mut(), &waker).is_pending() && poll(second.as_mut(), &waker).is_pending());
    drop(held);
    assert_eq!(asked.recv_timeout(PATIENCE), Ok(true));
    client.close();
    assert_eq!(asked.recv_timeout(PATIENCE), Ok(false));
    assert_eq!(block_on(second).unwrap_err().kind(), ErrorKind::Cancelled);
}
