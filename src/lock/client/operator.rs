//! Looking at a server, breaking its locks, and evicting its clients.

use std::time::Duration;

use super::engine::Engine;
use super::session::Binding;
use crate::limits::MAX_NAME_BYTES;
use crate::lock::protocol::condition::Condition;
use crate::lock::protocol::messages::{Message, SessionId};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::protocol::report::{LockStatus, Page, Party, PartyKind, Query};
use crate::{Error, ErrorKind, Result};

/// With nobody left to await, a recovery ends within a few slices of the server's work.
const RECOVERY_POLL: Duration = Duration::from_millis(10);

pub fn status(engine: &Engine, query: &Query) -> Result<Vec<LockStatus>> {
    let prefix = query.prefix.as_ref().map_or(&[][..], Name::as_bytes);
    let after = query.after.clone().max(last_name_before(prefix));
    let Page(mut page) = engine.query(Message::Status(Query { after, ..query.clone() }))?;
    page.retain(|lock| lock.name.as_bytes().starts_with(prefix));
    Ok(page)
}

pub fn stat(engine: &Engine, lid: u64) -> Result<u64> {
    let binding = engine.state()?.user.session.leased.binding();
    match binding {
        Some(Binding::Classic { clt, stat_procedure: procedure }) => {
            engine.query::<u32>(Message::ClassicStat { procedure, clt, lid }).map(u64::from)
        }
        _ => engine.query(Message::GrantCount),
    }
}

pub fn condition(engine: &Engine) -> Result<Condition> {
    engine.query(Message::Condition)
}

pub fn evict(engine: &Engine, client: u64) -> Result<()> {
    let session = SessionId(client);
    engine.query(Message::Evict { session }).map_err(|error| match error.kind() {
        ErrorKind::NotFound => ErrorKind::NotFound.because(format!("client {session} has no session")),
        _ => error,
    })
}

pub fn break_lock(engine: &Engine, name: &Name) -> Result<()> {
    name.check()?;
    let below: Token = engine.query(Message::Break { name: name.clone(), below: None }).map_err(|error| {
        match error.kind() {
            ErrorKind::NotFound => not_held(name),
            _ => error,
        }
    })?;
    engine.query(Message::Break { name: name.clone(), below: Some(below) })
}

pub fn force_break(engine: &Engine, name: &Name) -> Result<Option<u64>> {
    name.check()?;
    // Asked first, so that a client that reclaims meanwhile is seen as the holder.
    let recovery = condition(engine)?.recovery;
    let holders = holders_of(engine, name)?;
    if let (Some(recovery), []) = (&recovery, &holders[..]) {
        let [awaited] = &recovery.awaited[..] else {
            return Err(ErrorKind::Invalid.because(format!(
                "who holds lock {name} is not known, so evict each client that is dead: {recovery}"
            )));
        };
        evict(engine, awaited.client)?;
        break_inherited(engine, name)?;
        return Ok(Some(awaited.client));
    }
    evict_holders(engine, name, holders).map(|()| None)
}

/// A minimum hold, or what a client without a lease held before the restart, shows only after recovery.
fn break_inherited(engine: &Engine, name: &Name) -> Result<()> {
    while condition(engine)?.recovery.is_some_and(|recovery| recovery.awaited_count == 0) {
        std::thread::sleep(RECOVERY_POLL);
    }
    let mut holders = holders_of(engine, name)?;
    holders.retain(|holder| matches!(holder.kind, PartyKind::BeforeRestart | PartyKind::MinimumHold));
    match holders.iter().map(|holder| holder.token).max() {
        Some(newest) => engine.query(Message::Break { name: name.clone(), below: Some(Token(newest + 1)) }),
        None => Ok(()),
    }
}

fn evict_holders(engine: &Engine, name: &Name, mut holders: Vec<Party>) -> Result<()> {
    let Some(newest) = holders.iter().map(|holder| holder.token).max() else {
        return Err(not_held(name));
    };
    // Status lists only the first holders. Those granted since we began are not the dead ones.
    loop {
        holders.retain(|holder| holder.token <= newest);
        if holders.is_empty() {
            return Ok(());
        }
        holders.retain(|holder| holder.kind == PartyKind::Leased);
        if holders.is_empty() {
            // No lease is left to wait for, so an ordinary break is immediate.
            return engine
                .query(Message::Break { name: name.clone(), below: Some(Token(newest.saturating_add(1))) });
        }
        for holder in &holders {
            match evict(engine, holder.client) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        holders = holders_of(engine, name)?;
    }
}

fn holders_of(engine: &Engine, name: &Name) -> Result<Vec<Party>> {
    Ok(status(engine, &Query::named(name.clone()))?.pop().map(|lock| lock.holders).unwrap_or_default())
}

/// No name sorts between this and `prefix`.
fn last_name_before(prefix: &[u8]) -> Option<Name> {
    let mut name = prefix.to_vec();
    if let Some(lower) = name.pop()?.checked_sub(1) {
        name.push(lower);
        name.resize(MAX_NAME_BYTES.max(name.len()), u8::MAX);
    }
    Some(Name::from(&*name))
}

fn not_held(name: &Name) -> Error {
    ErrorKind::NotFound.because(format!("lock {name} is not held"))
}
