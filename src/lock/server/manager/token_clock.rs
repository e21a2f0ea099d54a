//! How fast tokens may be issued. A term with no stored ceiling starts from the date in
//! microseconds, so a token ahead of the date could be issued twice.
//!
//! The date is read once, when the term begins, so setting it back stops nothing.

use std::time::Duration;

use crate::lock::protocol::name::Token;
use crate::sys::Time;

/// What a term that begins ahead of the date may issue at once.
const HEAD_START: Token = 1 << 16;

pub struct TokenClock {
    began: Time,
    date: Token,
    /// A stored ceiling may be ahead of the date: by two seconds after a quick restart, and by any
    /// time if the date was set back. Tokens then rise from here at half its pace, until it has caught up.
    ahead: Option<Token>,
}

impl TokenClock {
    pub fn new(now: Time, date: Token, first: Token) -> Self {
        Self { began: now, date, ahead: (first > date).then_some(first + HEAD_START) }
    }

    /// The first token that is too early.
    pub fn limit(&self, now: Time) -> Token {
        let elapsed = (now - self.began).as_micros() as Token;
        (self.date + elapsed + 1).max(self.ahead.map_or(0, |ahead| ahead + elapsed / 2 + 1))
    }

    /// When a token stops being too early.
    pub fn time_of(&self, token: Token) -> Time {
        let at_half_pace = self.ahead.map_or(Token::MAX, |ahead| 2 * token.saturating_sub(ahead));
        self.began + Duration::from_micros(token.saturating_sub(self.date).min(at_half_pace))
    }
}
