//! One grant of one lock, as its client knows it.
//!
//! ```text
//!               release
//!     Held  <------------->  Idle  ------- recall ------+
//!       |       acquire                                 v
//!       +-- recall -->  Wanted  --- last release --->  Leaving  --- flushed --->  given back
//!
//!     any of these  --- break --->  Broken  --- the margin is over --->  Lost  <--- the session ends
//! ```
//!
//! - A grant that may not be kept begins as `Wanted`.
//! - One with a shared word is `Held` or `Idle` as the word is, and `Wanted` once the server has ended the loan.
//! - Every grant is the server's too, and would be reclaimed, but for a `Lost` one and an idle word.

use smallvec::SmallVec;

use super::uses::{Asker, GrantUse, HandsOver, Waiting};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::{Amendment, Attachment, check_value};
use crate::lock::protocol::word::SharedWord;
use crate::sys::{ThreadId, Time};
use crate::{ErrorKind, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GrantState {
    /// In use, and kept afterwards.
    Held,
    Idle,
    /// In use, and goes back afterwards.
    Wanted,
    /// Goes back when the return callback has run.
    Leaving,
    /// The program has the margin to stop.
    Broken,
    Lost,
}

/// What a grant has if it is not a plain one.
#[derive(Default)]
struct GrantExtras {
    attachment: Attachment,
    has_time_limit: bool,
    /// It was upgraded on its way back, and this token must go back with it.
    successor: Option<Token>,
    /// A close may be flushing it, so no release gives it back.
    is_taken_over: bool,
}

/// What a release leaves to do.
#[derive(Clone, Copy)]
pub enum Released {
    /// It is kept, or others still use it.
    Stays,
    /// It is `Leaving`.
    NeedsFlush(Token),
    /// The server must be told.
    Free(Token),
    Lost(Token),
}

pub struct Grant {
    token: Token,
    mode: Mode,
    /// A cached exclusive grant can serve shared users.
    used_as: Mode,
    state: GrantState,
    uses: SmallVec<[GrantUse; 1]>,
    word: Option<Box<SharedWord>>,
    extras: Option<Box<GrantExtras>>,
}

impl Grant {
    #[inline]
    pub fn new(token: Token, mode: Mode, taker: Option<Waiting>) -> Self {
        let uses = SmallVec::from_buf([GrantUse::new(taker)]);
        Self { token, mode, used_as: mode, state: GrantState::Wanted, uses, word: None, extras: None }
    }

    pub fn attach(&mut self, attachment: Attachment, has_time_limit: bool) {
        self.extras = Some(Box::new(GrantExtras { attachment, has_time_limit, ..GrantExtras::default() }));
    }

    /// For a new grant that the server lets the client keep: by this word, or else in its cache.
    pub fn keep(&mut self, word: Option<SharedWord>) {
        (self.state, self.word) = (GrantState::Held, word.map(Box::new));
    }

    /// An acquire that it serves, if it can.
    #[inline(always)]
    pub fn take(&mut self, now: Time, mode: Mode, taker: Option<Waiting>) -> Option<Token> {
        let is_idle = self.state == GrantState::Idle;
        if let Some(word) = &mut self.word {
            if !(is_idle && mode == self.mode && word.take(now)) {
                return None;
            }
            self.token = word.peek_token();
        } else if !self.is_cached_for(mode) || (!is_idle && self.used_as.conflicts_with(mode)) {
            return None;
        }
        (self.state, self.used_as) = (GrantState::Held, mode);
        if is_idle {
            // A push would be a tenth of the short way's time.
            self.uses = SmallVec::from_buf([GrantUse::new(taker)]);
        } else {
            self.uses.push(GrantUse::new(taker));
        }
        Some(self.token)
    }

    /// A release that leaves it idle. It ends no use in any other case.
    #[inline(always)]
    pub fn put_back(&mut self, asker: Asker, hands_over: &HandsOver) -> bool {
        let &[only] = &self.uses[..] else { return false };
        // The session must see the first hand-over.
        let is_meant = asker.may_mean(self.token) && (!only.is_handed_over_to(asker) || hands_over.is_seen());
        if !is_meant || !self.become_idle(only, asker) {
            return false;
        }
        self.uses.pop();
        true
    }

    /// Ends one of its uses.
    #[inline]
    pub fn release(&mut self, place: usize, asker: Asker, flushes: bool, hands_over: &HandsOver) -> Released {
        let ended = self.uses.swap_remove(place);
        if ended.is_handed_over_to(asker) {
            hands_over.note();
        }
        if self.is_lost() {
            Released::Lost(self.token)
        } else if !self.uses.is_empty() || self.become_idle(ended, asker) {
            Released::Stays
        } else if flushes {
            self.state = GrantState::Leaving;
            Released::NeedsFlush(self.token)
        } else {
            Released::Free(self.token)
        }
    }

    /// False if it must go back to the server.
    #[inline(always)]
    fn become_idle(&mut self, last: GrantUse, asker: Asker) -> bool {
        if self.state != GrantState::Held {
            return false;
        }
        if let Some(word) = &mut self.word {
            if !word.put_back() {
                self.recall();
                return false;
            }
            if last.leaves_token_behind(asker) {
                word.token();
            }
        }
        self.state = GrantState::Idle;
        true
    }

    /// The token check, for one of its uses. False if it is lost.
    pub fn check(&mut self, place: usize, asker: Asker) -> bool {
        if self.is_lost() {
            self.uses[place].tell_of_loss();
        }
        // The program is shown the token, so no later take may have it.
        if let (Some(word), None) = (&mut self.word, asker.token) {
            word.token();
        }
        !self.is_lost()
    }

    /// It is kept no longer. False if it is going already.
    #[inline(never)]
    pub fn recall(&mut self) -> bool {
        self.state = match self.state {
            GrantState::Held | GrantState::Wanted => GrantState::Wanted,
            GrantState::Idle => GrantState::Leaving,
            GrantState::Leaving | GrantState::Broken | GrantState::Lost => return false,
        };
        self.word = None;
        true
    }

    /// Makes it `Broken` or `Lost`. `is_told` says which threads will hear of that without asking.
    pub fn lose(&mut self, state: GrantState, is_told: &dyn Fn(Option<ThreadId>) -> bool) {
        (self.state, self.word) = (state, None);
        for it in self.uses.iter_mut().filter(|it| is_told(it.thread())) {
            it.tell_of_loss();
        }
    }

    pub fn drop_idle_word(&mut self) {
        if self.is_idle_word() {
            self.lose(GrantState::Lost, &|_| false);
        }
    }

    /// That thread has acquired the lock again.
    pub fn move_on(&mut self, thread: ThreadId) {
        for it in &mut self.uses {
            it.move_on(thread);
        }
    }

    /// It is lost, and each thread that used it has acquired the lock again since.
    pub fn is_left_behind(&self) -> bool {
        self.state == GrantState::Lost && self.uses.iter().all(|it| it.has_moved_on())
    }

    pub fn check_convertible(&self, name: &Name, from: Mode) -> Result<()> {
        let (kind, reason) = if !self.slots().is_empty() {
            (ErrorKind::Invalid, "it has slots")
        } else if self.has_time_limit() {
            (ErrorKind::Invalid, "it has a minimum hold, or a maximum one")
        } else if self.used_as == from && self.uses.len() == 1 {
            return Ok(());
        } else if self.used_as == from {
            (ErrorKind::Conflict, "other threads of this client share its cached grant")
        } else if from == Mode::Shared {
            (ErrorKind::Invalid, "it is exclusive already")
        } else {
            (ErrorKind::Invalid, "it is shared already")
        };
        Err(kind.because(format!("lock {name} cannot be converted: {reason}")))
    }

    /// No other thread may join it from the cache, so it is kept no longer.
    pub fn begin_conversion(&mut self, name: &Name, from: Mode) -> Result<()> {
        self.check_convertible(name, from)?;
        self.recall();
        Ok(())
    }

    pub fn downgrade(&mut self, name: &Name) -> Result<Amendment> {
        self.begin_conversion(name, Mode::Exclusive)?;
        (self.mode, self.used_as) = (Mode::Shared, Mode::Shared);
        Ok(Amendment::Downgrade)
    }

    /// The server has granted that. False if the program has let go of it meanwhile.
    pub fn upgrade(&mut self, new: Token) -> bool {
        if !self.is_in_use() {
            // Its flush counts on the hold, which now has the new token.
            self.extras().successor = Some(new);
            return false;
        }
        assert!(
            self.state == GrantState::Wanted && self.uses.len() == 1,
            "a grant was converted under others"
        );
        let old = std::mem::replace(&mut self.token, new);
        self.extras().attachment.note_upgrade_from(old);
        (self.mode, self.used_as) = (Mode::Exclusive, Mode::Exclusive);
        true
    }

    pub fn set_value(&mut self, value: &[u8]) -> Result<Amendment> {
        check_value(value)?;
        self.recall();
        let attachment = &mut self.extras().attachment;
        (attachment.edition, attachment.value) = (attachment.edition + 1, value.into());
        Ok(Amendment::Value { edition: attachment.edition, value: value.into() })
    }

    pub fn take_over(&mut self) {
        self.extras().is_taken_over = true;
    }

    /// Its callback has run. Returns its token and its successor's, as far as the server is to have them now.
    /// `None` unless it is on its way back.
    pub fn give_back(&mut self) -> Option<[Option<Token>; 2]> {
        if !self.is_on_its_way_back() {
            return None;
        }
        if self.is_being_flushed() && self.extras.as_ref().is_some_and(|extras| extras.is_taken_over) {
            return Some([None, None]);
        }
        self.lose(GrantState::Lost, &|_| false);
        Some([Some(self.token), self.extras.take().and_then(|extras| extras.successor)])
    }

    fn extras(&mut self) -> &mut GrantExtras {
        self.extras.get_or_insert_default()
    }

    pub fn token(&self) -> Token {
        self.token
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn state(&self) -> GrantState {
        self.state
    }

    pub fn uses(&self) -> &[GrantUse] {
        &self.uses
    }

    pub fn word(&self) -> Option<&SharedWord> {
        self.word.as_deref()
    }

    pub fn attachment(&self) -> Option<&Attachment> {
        self.extras.as_ref().map(|extras| &extras.attachment).filter(|attachment| !attachment.is_empty())
    }

    pub fn slots(&self) -> &[u16] {
        self.attachment().map_or(&[], |attachment| &attachment.slots)
    }

    pub fn has_time_limit(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.has_time_limit)
    }

    pub fn is_cached_for(&self, mode: Mode) -> bool {
        self.word.is_none()
            && matches!(self.state, GrantState::Held | GrantState::Idle)
            && (self.mode == Mode::Exclusive || mode == Mode::Shared)
    }

    pub fn is_idle_word(&self) -> bool {
        self.state == GrantState::Idle && self.word.is_some()
    }

    pub fn is_the_servers(&self) -> bool {
        self.state != GrantState::Lost && !self.is_idle_word()
    }

    pub fn is_in_use(&self) -> bool {
        matches!(self.state, GrantState::Held | GrantState::Wanted)
    }

    pub fn is_on_its_way_back(&self) -> bool {
        matches!(self.state, GrantState::Leaving | GrantState::Broken)
    }

    pub fn is_being_flushed(&self) -> bool {
        self.state == GrantState::Leaving
    }

    /// As far as the program is concerned.
    pub fn is_lost(&self) -> bool {
        matches!(self.state, GrantState::Broken | GrantState::Lost)
    }
}
