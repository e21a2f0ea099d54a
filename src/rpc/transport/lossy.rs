//! The lab's `RPC_LOSSY`: before a frame is sent, the connection may be cut instead.

use crate::{ErrorKind, Result, sys};

/// Reads a number from one of the lab's variables. Unset or empty is zero.
pub fn number_from_environment(name: &str) -> Result<u32> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(0),
        text => text
            .parse()
            .map_err(|_| ErrorKind::Invalid.because(format!("{name} must be a whole number, not {text:?}"))),
    }
}

/// Read for each new client and server, since the lab's tests change it as they run.
pub fn percent_from_environment() -> Result<u32> {
    number_from_environment("RPC_LOSSY")
}

pub struct Lossy {
    percent: u32,
    random: fastrand::Rng,
}

impl Lossy {
    pub fn new(percent: u32) -> Self {
        Self { percent, random: fastrand::Rng::with_seed(sys::random_u64()) }
    }

    pub fn is_on(&self) -> bool {
        self.percent > 0
    }

    pub fn strikes(&mut self) -> bool {
        self.is_on() && self.random.u32(..100) < self.percent
    }
}
