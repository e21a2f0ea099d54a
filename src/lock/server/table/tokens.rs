//! The one counter behind fencing tokens and session ids.

use crate::lock::protocol::name::Token;

pub struct Tokens {
    next: Token,
    /// Tokens from here up could be issued again after a crash.
    limit: Token,
    /// Tokens from here up would be ahead of the clock.
    clock_limit: Token,
}

impl Tokens {
    /// Starts with none that a grant may use.
    pub fn new(first: Token) -> Self {
        Self { next: first, limit: first, clock_limit: Token::MAX }
    }

    pub fn next(&self) -> Token {
        self.next
    }

    /// Above every grant so far, and above none to come, even after a crash.
    pub fn bound(&self) -> Token {
        self.next.min(self.limit)
    }

    pub fn are_left(&self) -> bool {
        self.next < self.limit.min(self.clock_limit)
    }

    /// Whether time alone will bring the next one.
    pub fn await_the_clock(&self) -> bool {
        (self.clock_limit..self.limit).contains(&self.next)
    }

    pub fn set_clock_limit(&mut self, limit: Token) {
        self.clock_limit = limit;
    }

    pub fn take(&mut self) -> Token {
        self.next += 1;
        self.next - 1
    }

    pub fn raise_limit(&mut self, limit: Token) {
        assert!(limit >= self.limit, "the token limit went backwards");
        self.limit = limit;
    }
}
