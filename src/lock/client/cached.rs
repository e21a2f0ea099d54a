//! The short way to a cached lock. It makes no system call and wakes nobody; where more is needed
//! it changes nothing, and the caller goes the long way.

use super::Client;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::sys::{ThreadId, Time};

impl Client {
    #[inline]
    pub(crate) fn reuse(&self, name: &Name, mode: Mode) -> Option<Token> {
        self.shared.settings.profile.cache.then_some(())?;
        // A pause can follow any acquire, so it is the token check and the release that must be exact.
        self.shared.board.touch(|driver| {
            driver.session.reuse(driver.clock.now_at_the_latest(), name, mode, Some(ThreadId::current()))
        })
    }

    #[inline]
    pub(crate) fn put_back(&self, name: &Name, token: Option<Token>) -> Option<()> {
        self.shared.settings.profile.cache.then_some(())?;
        self.shared.board.touch(|driver| driver.session.put_back(Time::now(), name, token))
    }
}
