//! The grants that sessions are asked to give back, and have yet to be told of. One can outlast its hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::limits::MAX_NAMES_PER_MESSAGE;
use crate::lock::protocol::messages::{Recall, Recalls};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::table::OwnerKey;

/// About the memory that one takes, besides its name.
const RECALL_BYTES: usize = 150;

/// Who broke a grant, if it is broken.
pub type Breaker = Option<Arc<str>>;

#[derive(Default)]
pub struct Untold {
    recalls: BTreeMap<(OwnerKey, Token, Name), Breaker>,
    bytes: usize,
}

impl Untold {
    pub fn add(&mut self, owner: OwnerKey, name: Name, token: Token, breaker: Breaker) {
        let earlier = self.remove(owner, &name, token).flatten();
        self.bytes += bytes_of(&name);
        self.recalls.insert((owner, token, name), earlier.or(breaker));
    }

    /// Gives its breaker, if it was still untold.
    #[inline]
    pub fn remove(&mut self, owner: OwnerKey, name: &Name, token: Token) -> Option<Breaker> {
        if self.recalls.is_empty() {
            return None;
        }
        let breaker = self.recalls.remove(&(owner, token, name.clone()))?;
        self.bytes -= bytes_of(name);
        Some(breaker)
    }

    /// The owner's oldest, as many as one answer has room for. `None` if it has none.
    pub fn take(&mut self, owner: OwnerKey) -> Option<Recalls> {
        let mut taken = Recalls::default();
        while taken.grants.len() < MAX_NAMES_PER_MESSAGE
            && let Some((next, _)) = self.recalls.range((owner, Token::NONE, Name::from(""))..).next()
            && let (_, token, name) = next.clone()
            && next.0 == owner
            && let Some(breaker) = self.remove(owner, &name, token)
        {
            taken.grants.push(Recall { name, token, broken: breaker.is_some() });
            taken.breakers.extend(breaker.as_deref().map(String::from));
        }
        (!taken.grants.is_empty()).then_some(taken)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

fn bytes_of(name: &Name) -> usize {
    RECALL_BYTES + name.as_bytes().len()
}
