//! A global that a forked child starts afresh, since a thread of the parent may have held its locks.

use once_cell::race::OnceBox;

use super::fork::Origin;

pub struct PerProcess<T>(OnceBox<Generation<T>>);

struct Generation<T> {
    origin: Origin,
    value: T,
    child: PerProcess<T>,
}

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    /// Threads that race may each call `create`; one value is kept.
    pub fn get_or_init(&self, create: impl Fn() -> T) -> &T {
        let create = || Box::new(Generation { origin: Origin::here(), value: create(), child: Self::new() });
        let mut generation = self.0.get_or_init(create);
        while !generation.origin.is_here() {
            generation = generation.child.0.get_or_init(create);
        }
        &generation.value
    }
}
