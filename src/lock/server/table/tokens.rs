//! The one counter behind fencing tokens and session ids.

use crate::lock::protocol::name::Token;

pub struct Tokens {
    next: Token,
    /// Tokens from here up could be issued again after a crash.
    limit: Token,
}

impl Tokens {
    /// Starts with none that a grant may use.
    pub fn new(first: Token) -> Self {
        Self { next: first, limit: first }
    }

    pub fn next(&self) -> Token {
        self.next
    }

    /// Above every grant so far, and above none to come, even after a crash.
    pub fn bound(&self) -> Token {
        self.next.min(self.limit)
    }

    pub fn are_left(&self) -> bool {
        self.next < self.limit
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
