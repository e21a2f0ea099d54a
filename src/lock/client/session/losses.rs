//! Why locks were lost.

use std::collections::VecDeque;
use std::fmt;
use std::ops::RangeInclusive;

use crate::limits::MAX_REMEMBERED_LOSSES;
use crate::lock::protocol::name::{Name, Token};
use crate::{Error, ErrorKind};

/// The kind of a [`Loss`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossCause {
    /// An operator broke the lock.
    Broken,
    /// The server no longer has the client's session: it was evicted, say, or the state is gone.
    Forgotten,
    /// The client could not renew its lease.
    NotRenewed,
}

/// Why a lock was lost. It displays as a clause, such as `it was broken by "ops" at 10.0.0.7`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    cause: LossCause,
    text: String,
}

impl Loss {
    /// Its kind, for programs.
    pub fn cause(&self) -> LossCause {
        self.cause
    }

    pub(super) fn broken(by: &str) -> Self {
        let by = if by.is_empty() { "an operator" } else { by };
        Self { cause: LossCause::Broken, text: format!("it was broken by {by}") }
    }

    pub(super) fn not_renewed(why: impl fmt::Display) -> Self {
        Self { cause: LossCause::NotRenewed, text: format!("its lease could not be renewed: {why}") }
    }

    /// The server's answer ended the session.
    pub(super) fn answered(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Lost | ErrorKind::Forgotten | ErrorKind::NotFound | ErrorKind::ServerRestarted => {
                Self { cause: LossCause::Forgotten, text: error.to_string() }
            }
            _ => Self::not_renewed(error),
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The latest losses, oldest first. That of a session has no name, and spans its grants' tokens.
#[derive(Default)]
pub struct Losses(VecDeque<(Option<Name>, RangeInclusive<Token>, Loss)>);

impl Losses {
    pub fn add(&mut self, name: Option<Name>, tokens: RangeInclusive<Token>, loss: Loss) {
        if self.0.len() == MAX_REMEMBERED_LOSSES {
            self.0.pop_front();
        }
        self.0.push_back((name, tokens, loss));
    }

    /// Without a token, the last that may have been this lock's.
    pub fn find(&self, name: &Name, token: Option<Token>) -> Option<&Loss> {
        let mut found = None;
        for (named, tokens, loss) in &self.0 {
            if token.is_none_or(|token| tokens.contains(&token)) && named.as_ref().is_none_or(|it| it == name)
            {
                found = Some(loss);
                // A grant that is broken stays so when its session is lost later.
                if named.is_some() && token.is_some() {
                    break;
                }
            }
        }
        found
    }

    #[cold]
    pub fn error(&self, name: &Name, token: Option<Token>) -> Error {
        match self.find(name, token) {
            Some(loss) => ErrorKind::Lost.because(format!("lock {name} was lost: {loss}")),
            None => ErrorKind::Lost.because(format!("lock {name} was lost")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_keeps_its_own_reason_until_too_many_have_followed() {
        let (mut losses, [a, b]) = (Losses::default(), ["a", "b"].map(Name::from));
        losses.add(Some(a.clone()), Token(5)..=Token(5), Loss::broken("ops"));
        losses.add(None, Token(4)..=Token(6), Loss::not_renewed("no answer"));
        let cause = |losses: &Losses, name, token| losses.find(name, Some(token)).map(Loss::cause);
        assert_eq!(cause(&losses, &a, Token(5)), Some(LossCause::Broken));
        assert_eq!(cause(&losses, &b, Token(5)), Some(LossCause::NotRenewed));
        assert_eq!(cause(&losses, &a, Token(7)), None);
        for _ in 0..MAX_REMEMBERED_LOSSES {
            losses.add(None, Token(9)..=Token(9), Loss::not_renewed("no answer"));
        }
        assert_eq!(cause(&losses, &b, Token(5)), None);
    }
}
