//! The descriptor through which a client tells an event loop that it has results.

use std::sync::Arc;

use crate::sys::Event;

/// It costs no descriptor until the program asks for one.
#[derive(Default)]
pub struct ReadyFlag {
    is_set: bool,
    event: Option<Arc<Event>>,
}

impl ReadyFlag {
    pub fn is_set(&self) -> bool {
        self.is_set
    }

    pub fn set(&mut self, is_set: bool) {
        match self.event.as_ref().filter(|_| is_set != self.is_set) {
            Some(event) if is_set => event.set(),
            Some(event) => event.clear(),
            None => {}
        }
        self.is_set = is_set;
    }

    pub(super) fn show_on(&mut self, event: Arc<Event>) {
        if self.is_set {
            event.set();
        }
        self.event = Some(event);
    }
}
