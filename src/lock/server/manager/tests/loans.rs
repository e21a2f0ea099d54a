//! Words that are lent, with clients that have a file and clients that have a pool.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::limits::MAX_WORDS_PER_SESSION;
use crate::lock::protocol::messages::{Message, OK, Profile, RequestNumber, SessionId, Term};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::session_file::memory::MemoryFolder;
use crate::lock::protocol::session_file::{ClientFolder, FileId, OwnFile, ServerFolder};
use crate::lock::protocol::terms::Attachment;
use crate::lock::protocol::word::{Memory, POOL_BYTES, SharedWord, WordInbox};
use crate::lock::server::manager::{Beginning, Effect, LocalFolder, LockManager, Outcome};
use crate::rpc::protocol::wire::{Lane, Xid};
use crate::rpc::server::reply_cache::{CallId, Caller, Notice};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;

struct Bench {
    manager: LockManager,
    folder: MemoryFolder,
    sent_pool: Arc<Mutex<Option<Memory>>>,
    now: Time,
    calls: u32,
}

struct Client {
    caller: Caller,
    session: SessionId,
    file: Option<OwnFile>,
    inbox: WordInbox,
}

fn begin(now: Time, folder: &MemoryFolder, sent_pool: &Arc<Mutex<Option<Memory>>>) -> LockManager {
    let sent_pool = sent_pool.clone();
    let make_pool = move |_: &Peer| {
        let memory: Memory = Arc::new(Vec::from_iter((0..POOL_BYTES / 8).map(|_| AtomicU64::new(0))));
        Some(sent_pool.lock().unwrap().insert(memory).clone())
    };
    let local = Some(LocalFolder { folder: Box::new(folder.clone()), sessions: folder.find_sessions() });
    let token_floor = Token(now.as_nanos() / 1_000);
    LockManager::new(
        now,
        Beginning { local, pool_maker: Some(Box::new(make_pool)), token_floor, ..Beginning::default() },
    )
}

impl Bench {
    fn new() -> Self {
        let (folder, sent_pool, now) =
            (MemoryFolder::default(), Arc::default(), Time::ZERO + Duration::from_secs(1));
        Self { manager: begin(now, &folder, &sent_pool), folder, sent_pool, now, calls: 0 }
    }

    /// Each call comes ten milliseconds after the last. Returns the answers that say OK.
    fn ask(&mut self, caller: Caller, message: Message) -> Vec<Outcome> {
        (self.calls, self.now) = (self.calls + 1, self.now + Duration::from_millis(10));
        let peer = Arc::new(Peer { lifeline: Some(Arc::default()), ..Peer::default() });
        self.manager.hear(self.now, CallId { caller, lane: Lane(0), xid: Xid(self.calls) }, &peer, message);
        self.answers()
    }

    fn answers(&mut self) -> Vec<Outcome> {
        while self.manager.next_deadline() <= self.now {
            self.manager.tick(self.now, self.now);
        }
        let answer =
            |effect| if let Effect::Reply { status: OK, result, .. } = effect { Some(result) } else { None };
        std::iter::from_fn(|| self.manager.next_effect()).filter_map(answer).collect()
    }

    fn open(&mut self, has_file: bool) -> Client {
        let (caller, sent_pool) = (Caller::for_test(self.calls + 1), self.sent_pool.clone());
        let (id, file) = has_file.then(|| self.folder.create().unwrap()).unzip();
        let profile = Box::new(Profile { lease: Some(Duration::from_secs(3_600)), ..Profile::default() });
        let [Outcome::Number(session)] =
            self.ask(caller, Message::Open { term: Term(0), profile, file: id })[..]
        else {
            panic!("no session")
        };
        let inbox = WordInbox::new(move || sent_pool.lock().unwrap().take());
        let client = Client { caller, session: SessionId(session), file: file.map(OwnFile::new), inbox };
        if !has_file {
            let [Outcome::Granted(first)] = self.acquire(&client, "first", Mode::Shared, false)[..] else {
                panic!("a first grant was lent")
            };
            self.release(&client, "first", first.token);
        }
        client
    }

    fn acquire(&mut self, client: &Client, name: &str, mode: Mode, is_try: bool) -> Vec<Outcome> {
        let (locks, request) = ([(name.into(), mode)].into(), RequestNumber(self.calls.into()));
        let (session, releases) = (client.session, Default::default());
        self.ask(client.caller, Message::Acquire { session, request, is_try, locks, releases, terms: None })
    }

    fn release(&mut self, client: &Client, name: &str, token: Token) -> Vec<Outcome> {
        self.ask(
            client.caller,
            Message::Release { session: client.session, grants: [(name.into(), token)].into() },
        )
    }

    #[track_caller]
    fn borrow(&mut self, client: &mut Client, name: &str) -> SharedWord {
        self.borrow_as(client, name, Mode::Exclusive)
    }

    #[track_caller]
    fn borrow_as(&mut self, client: &mut Client, name: &str, mode: Mode) -> SharedWord {
        let [Outcome::Lent(granted, offer)] = self.acquire(client, name, mode, true)[..] else {
            panic!("{name} was not lent")
        };
        match &mut client.file {
            Some(file) => {
                let word = file.word(offer, granted.token).unwrap();
                assert!(file.accept(granted.token));
                word
            }
            None => client.inbox.word(offer, granted.token).unwrap(),
        }
    }

    /// A word that has tokens to spare, and is held under a later one than its grant's.
    fn borrow_and_retake(&mut self, client: &mut Client, name: &str) -> SharedWord {
        assert!(self.borrow(client, name).put_back());
        let mut word = self.borrow(client, name);
        let first = word.token();
        self.now = self.now + Duration::from_secs(5);
        assert!(word.put_back() && word.take(self.now) && word.peek_token() == first + 1);
        word
    }
}

fn with_either_memory(test: impl Fn(&mut Bench, Client, Client)) {
    for has_file in [true, false] {
        let mut bench = Bench::new();
        let (a, b) = (bench.open(has_file), bench.open(has_file));
        test(&mut bench, a, b);
    }
}

#[test]
fn a_lock_that_was_put_back_is_free_to_a_try_and_the_next_token_is_higher() {
    with_either_memory(|bench, mut a, mut b| {
        let mut word = bench.borrow_and_retake(&mut a, "x");
        assert!(word.put_back());
        assert!(bench.borrow(&mut b, "x").token() > word.token());
        assert!(!word.take(bench.now));
    });
}

#[test]
fn a_waiter_ends_the_loan_and_comes_next() {
    with_either_memory(|bench, mut a, b| {
        let mut word = bench.borrow_and_retake(&mut a, "x");
        assert!(bench.acquire(&b, "x", Mode::Shared, false).is_empty());
        assert!(!word.is_untouched() && !word.put_back());
        assert_eq!(bench.release(&a, "x", word.peek_token()).len(), 2);
    });
}

#[test]
fn only_the_newest_reader_has_a_word_so_tokens_rise_among_readers_too() {
    with_either_memory(|bench, mut a, mut b| {
        let mut first = bench.borrow_as(&mut a, "x", Mode::Shared);
        let mut second = bench.borrow_as(&mut b, "x", Mode::Shared);
        assert!(!first.put_back() && second.put_back());
        assert_eq!(bench.manager.metrics().held_locks, 1);
        bench.release(&a, "x", first.token());
        assert_eq!(bench.manager.metrics().held_locks, 0);

        assert!(second.take(bench.now) && second.token() > first.token());
        assert!(bench.acquire(&a, "x", Mode::Exclusive, true).is_empty());
    });
}

#[test]
fn stat_counts_each_take_once_and_reads_one_word_in_a_step() {
    with_either_memory(|bench, mut a, b| {
        let stat = |bench: &mut Bench| match bench.ask(b.caller, Message::GrantCount)[..] {
            [Outcome::Number(count)] => count,
            _ => panic!("no count"),
        };
        let mut words = Vec::from_iter((0..20).map(|name| bench.borrow(&mut a, &name.to_string())));
        let before = stat(bench);
        for round in 1..=3 {
            assert!(words.iter_mut().all(|word| word.put_back() && word.take(bench.now)));
            assert_eq!(stat(bench), before + 20 * round);
        }
        bench.ask(b.caller, Message::Status(Default::default()));
        assert_eq!(stat(bench), before + 60);

        for name in 20..40 {
            bench.borrow(&mut a, &name.to_string());
        }
        bench.manager.set_slice(1);
        let call = CallId { caller: b.caller, lane: Lane(0), xid: Xid(0) };
        bench.manager.hear(bench.now, call, &Arc::default(), Message::GrantCount);
        for _ in 0..20 {
            bench.manager.tick(bench.now, bench.now);
            assert!(bench.manager.next_effect().is_none());
        }
        assert_eq!(bench.answers().len(), 1);
    });
}

#[test]
fn a_waiter_that_comes_back_ends_a_loan_that_was_made_while_it_was_away() {
    with_either_memory(|bench, mut a, b| {
        let token = bench.borrow(&mut a, "x").token();
        bench.acquire(&b, "x", Mode::Exclusive, false);
        bench.manager.notice(bench.now, Notice::Absent(b.caller));
        bench.release(&a, "x", token);
        assert!(bench.borrow(&mut a, "x").put_back());
        bench.manager.notice(bench.now, Notice::Present(b.caller));
        assert_eq!(bench.answers().len(), 1);
    });
}

#[test]
fn status_and_the_figures_show_each_take_and_no_lock_that_was_put_back() {
    with_either_memory(|bench, mut a, b| {
        let before = bench.manager.metrics().grants;
        let (mut idle, held) = (bench.borrow(&mut a, "idle"), bench.borrow_and_retake(&mut a, "held"));
        for _ in 0..10 {
            assert!(idle.put_back() && idle.take(bench.now));
        }
        assert!(idle.put_back());
        let figures =
            |bench: &Bench| (bench.manager.metrics().grants - before, bench.manager.metrics().held_locks);
        assert!(figures(bench) == (14, 1) && held.is_untouched());

        let [Outcome::Page(page)] = &bench.ask(b.caller, Message::Status(Default::default()))[..] else {
            panic!("no page")
        };
        let shown =
            Vec::from_iter(page.0.iter().map(|it| (it.name.clone(), it.holders[0].token, it.holders[0].age)));
        assert_eq!(shown, [("held".into(), held.peek_token().0, Duration::from_millis(10))]);
        assert_eq!(figures(bench), (14, 1));
    });
}

#[test]
fn a_sessions_words_stop_in_the_step_that_ends_it() {
    with_either_memory(|bench, mut a, b| {
        let (held, mut idle) = (bench.borrow(&mut a, "held"), bench.borrow_and_retake(&mut a, "idle"));
        assert!(idle.put_back());
        // No tick follows, as when the server is killed here.
        let call = CallId { caller: b.caller, lane: Lane(1), xid: Xid(1) };
        bench.manager.hear(bench.now, call, &Arc::default(), Message::Evict { session: a.session });
        assert!(!held.is_untouched() && !idle.take(bench.now));
    });
}

#[test]
fn whatever_takes_a_lock_or_looks_at_it_ends_the_loan_first() {
    let name = || Name::from("x");
    let messages: [&dyn Fn(SessionId) -> Message; 4] = [
        &|_| Message::Break { name: name(), below: None },
        &|_| Message::Observe { request: RequestNumber(1), name: name(), seen: None },
        &|session| Message::Evict { session },
        &|_| Message::Status(crate::lock::Query::named(name())),
    ];
    for message in messages {
        with_either_memory(|bench, mut a, b| {
            let word = bench.borrow(&mut a, "x");
            bench.ask(b.caller, message(a.session));
            assert!(!word.is_untouched(), "{:?}", message(a.session));
        });
    }
}

#[test]
fn what_a_dead_client_had_put_back_is_free_before_its_end_is_stored() {
    with_either_memory(|bench, mut a, mut b| {
        assert!(bench.borrow(&mut a, "x").put_back());
        bench.manager.process_died(a.session);
        // With no tick in between, the session's end has not counted as stored.
        bench.borrow(&mut b, "x");
    });
}

#[test]
fn only_a_client_that_reads_its_tokens_gets_more_of_them() {
    with_either_memory(|bench, mut a, _| {
        let mut last = Token::NONE;
        for expected in [1, 4, 16, 64, 256, 1_024, 1_024] {
            let (mut word, mut count) = (bench.borrow(&mut a, "x"), 0);
            loop {
                assert!(word.token() > std::mem::replace(&mut last, word.token()) && word.put_back());
                count += 1;
                if !word.take(bench.now) {
                    break;
                }
            }
            assert_eq!(count, expected);
        }
        assert_eq!(bench.borrow(&mut a, "y").token(), last + 1);
    });
}

#[test]
fn the_oldest_loan_makes_way_for_a_new_one() {
    let mut bench = Bench::new();
    let mut a = bench.open(false);
    let mut words = Vec::new();
    for name in 0..MAX_WORDS_PER_SESSION + 2 {
        words.push(bench.borrow(&mut a, &name.to_string()));
        assert!(name == 0 || words[name].put_back());
    }
    assert!(!words[0].put_back() && !words[1].take(bench.now) && words[2].take(bench.now));
    assert_eq!(bench.manager.metrics().held_locks, 2);
}

#[test]
fn a_new_server_reads_the_words_in_a_file_with_no_help_from_their_client() {
    let mut bench = Bench::new();
    let mut a = bench.open(true);
    let (mut idle, mut held) = (bench.borrow(&mut a, "idle"), bench.borrow_and_retake(&mut a, "held"));
    assert!(idle.put_back());
    bench.manager = begin(bench.now, &bench.folder, &bench.sent_pool);
    assert!(!idle.take(bench.now) && !held.put_back());
    let locks = Vec::from_iter(bench.manager.locks().into_iter().map(|it| (it.name, it.holders[0].token)));
    assert_eq!(locks, [("held".into(), held.peek_token().0)]);
}

#[test]
fn a_token_that_is_scribbled_into_a_file_does_not_raise_those_of_other_clients() {
    let mut bench = Bench::new();
    let mut a = bench.open(true);
    let token = bench.borrow(&mut a, "x").token();
    let mut file = bench.folder.open(FileId(0)).unwrap();
    file.map(0).unwrap();
    let listed = file.words().iter().rfind(|word| word.load(Relaxed) == token.0).unwrap();
    listed.store(1 << 59, Relaxed);

    bench.manager = begin(bench.now, &bench.folder, &bench.sent_pool);
    let mut b = bench.open(true);
    assert!((token..Token(1 << 53)).contains(&bench.borrow(&mut b, "y").token()));
    assert!(bench.acquire(&b, "x", Mode::Exclusive, true).is_empty());
}

#[test]
fn a_closed_socket_costs_one_look_however_many_sessions_its_client_has() {
    let (mut bench, caller) = (Bench::new(), Caller::for_test(1));
    let files = [(); 100].map(|()| bench.folder.create().unwrap());
    for (id, _) in &files {
        let open = Message::Open { term: Term(0), profile: Box::default(), file: Some(*id) };
        assert_eq!(bench.ask(caller, open).len(), 1);
    }
    bench.manager.set_slice(1);
    bench.manager.notice(bench.now, Notice::Absent(caller));
    assert_eq!(bench.manager.next_deadline(), Time::ZERO);
    bench.manager.tick(bench.now, bench.now);
    assert!(bench.manager.next_deadline() > bench.now);
}

#[test]
fn a_server_without_room_lets_a_client_reclaim_what_its_file_lists() {
    let mut bench = Bench::new();
    let mut client = bench.open(true);
    let token = bench.borrow(&mut client, "x").token();
    bench.manager = begin(bench.now, &bench.folder, &bench.sent_pool);
    bench.manager.policy.memory_limit = 1;
    let (session, claims) = (client.session, vec![("x".into(), Mode::Exclusive, token)]);
    let attachments = vec![Attachment { edition: 1, value: vec![1], ..Attachment::default() }];
    let reclaim = Message::Reclaim { term: Term(0), session, claims, attachments, last: true };
    assert!(matches!(bench.ask(client.caller, reclaim)[..], [Outcome::Renewed]));
    assert!(bench.manager.locks()[0].holders[0].value.is_empty());
    bench.release(&client, "x", token);
    assert!(bench.manager.locks().is_empty());
}
