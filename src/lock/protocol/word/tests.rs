//! The word in one thread, and under loom, which tries the interleavings and the weak orderings.

use loom::cell::UnsafeCell;

use super::*;

const OFFER: Offer = Offer { place: 0, tokens: 3 };

fn memory() -> Memory {
    Arc::new([const { AtomicU64::new(0) }; LINE])
}

#[test]
fn a_take_moves_to_the_next_token_only_if_the_last_was_read() {
    let memory = memory();
    let loan = LentWord::begin(memory.clone(), OFFER, Token(100));
    let mut word = SharedWord::new(&memory, OFFER, Token(100)).unwrap();
    for token in 100..103 {
        assert!(word.put_back() && word.take(Time::ZERO));
        assert_eq!(word.token(), Token(token));
        assert!(word.put_back());
        assert_eq!(word.take(Time::from_nanos(7)), token < 102);
    }
    let (token, taken_at) = (102, Time::ZERO);
    assert_eq!(
        loan.end(),
        Reading { is_held: false, token: Token(token), has_no_token_left: true, takes: 5, taken_at }
    );
}

#[test]
fn an_offer_that_the_memory_does_not_bear_out_is_no_word() {
    let memory = memory();
    let loan = LentWord::begin(memory.clone(), OFFER, Token(100));
    assert!(SharedWord::new(&memory, OFFER, Token(101)).is_none());
    for offer in
        [Offer { place: 1, ..OFFER }, Offer { place: u32::MAX, ..OFFER }, Offer { tokens: 2_000, ..OFFER }]
    {
        assert!(SharedWord::new(&memory, offer, Token(100)).is_none());
    }
    loan.end();
    assert!(SharedWord::new(&memory, OFFER, Token(100)).is_none());
}

#[test]
fn no_value_in_the_word_gives_its_client_a_token_of_another() {
    let (memory, mut rng) = (memory(), fastrand::Rng::with_seed(1));
    for _ in 0..1_000 {
        let loan = LentWord::begin(memory.clone(), OFFER, Token(100));
        for word in memory.words() {
            word.set(rng.u64(..) | if rng.bool() { 0 } else { u64::MAX });
        }
        assert!((100..103).contains(&loan.end().token.0));
    }
}

#[test]
fn a_line_that_was_wiped_or_scribbled_on_is_held_and_counts_no_take() {
    let (memory, mut rng) = (memory(), fastrand::Rng::with_seed(1));
    for round in 0..1_000 {
        let loan = LentWord::begin(memory.clone(), OFFER, Token(100));
        for word in memory.words() {
            word.set(if round == 0 { 0 } else { rng.u64(..) });
        }
        let Reading { is_held, token, takes, .. } = loan.end();
        assert_eq!((is_held, token, takes), (true, Token(100), 0));
    }
}

/// The line, and what the lock protects.
struct World {
    line: Vec<loom::sync::atomic::AtomicU64>,
    data: UnsafeCell<Vec<Token>>,
}

// SAFETY: that the lock makes it so is what loom checks.
#[expect(unsafe_code)]
unsafe impl Sync for World {}

impl Words for Arc<World> {
    type Word = loom::sync::atomic::AtomicU64;

    fn words(&self) -> &[Self::Word] {
        &self.line
    }
}

impl World {
    #[expect(unsafe_code)]
    fn work_under(&self, token: Token) -> Vec<Token> {
        self.data.with_mut(|tokens| {
            // SAFETY: loom stops the test if another thread could be here.
            let tokens = unsafe { &mut *tokens };
            tokens.push(token);
            tokens.clone()
        })
    }
}

/// A client takes a lock again and again, while the server ends the loan and, if the lock is free,
/// gives it to a rival and lends the same word to another grant.
fn race(end: fn(&LentWord<Arc<World>>) -> Reading) {
    loom::model(move || {
        let line = (0..LINE).map(|_| loom::sync::atomic::AtomicU64::new(0)).collect();
        let world = Arc::new(World { line, data: UnsafeCell::default() });
        let loan = LentWord::begin(world.clone(), OFFER, Token(100));
        let (mut word, clients) = (SharedWord::new(&world, OFFER, Token(100)).unwrap(), world.clone());
        let client = loom::thread::spawn(move || {
            for takes in 0.. {
                clients.work_under(word.token());
                if !word.put_back() {
                    return (takes, Some(word.peek_token()));
                }
                if !word.take(Time::ZERO) {
                    return (takes, None);
                }
            }
            unreachable!("the tokens run out")
        });
        let used = end(&loan);
        if !used.is_held {
            world.work_under(Token(103));
            LentWord::begin(world.clone(), OFFER, Token(104));
            assert!(SharedWord::new(&world, OFFER, Token(104)).unwrap().put_back());
        }
        let (takes, still_held) = client.join().unwrap();
        assert_eq!((used.takes, Some(used.token).filter(|_| used.is_held)), (takes, still_held));
        assert!(world.work_under(Token(200)).is_sorted_by(|earlier, later| earlier < later));
    });
}

#[test]
fn the_server_finds_a_lock_held_or_takes_it_whole_and_counts_every_take() {
    race(LentWord::end);
}

#[test]
#[should_panic]
fn the_model_notices_a_server_that_decides_before_it_swaps() {
    race(|loan| (loan.look(), loan.end()).0);
}
