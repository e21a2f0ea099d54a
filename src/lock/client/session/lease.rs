//! The session as the server knows it: opening, renewing, reclaiming and closing it.
//!
//! ```text
//!              an op needs it              its id                 a new term
//!     closed  ---------------->  opening  -------->  attached  <-------------->  reclaiming
//!        ^                                              |       the last part        |
//!        +------ idle, run out or refused --------------+----------------------------+
//! ```
//!
//! - It is valid until a margin before the earliest moment at which the server may end it.
//! - Its end is final. Every call is then forgotten, so no answer to one session reaches the next.
//! - Each server is told of that end until one has answered, or a successor would wait out the lease.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::calls::{CallPurpose, LeaseCall, SessionCalls};
use super::errors;
use crate::limits::{DEFAULT_LEASE, MAX_ATTACHMENTS_PER_MESSAGE, MAX_NAMES_PER_MESSAGE};
use crate::lock::protocol::messages::{
    Message, NOENT, OK, Profile, RETRY, Recalls, SessionId, decode_result,
};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::session_file::{ClientFolder, OwnFile};
use crate::lock::protocol::terms::Attachment;
use crate::rpc::Decode;
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// Only a renewal shows that a server has gone silent, and its successor waits for every client.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Lease {
    profile: Profile,
    /// On `local:`, where each session has a file.
    folder: Option<Arc<dyn ClientFolder>>,
    margin: Duration,
    /// With the file of the session that is to come.
    opening: Option<Option<OwnFile>>,
    open: Option<OpenSession>,
    /// Sessions that were given up and have yet to be closed, earliest first.
    ended: VecDeque<GivenUp>,
    /// Those that the bound server has been asked to close.
    closing: Vec<SessionId>,
}

struct OpenSession {
    id: SessionId,
    valid_until: Time,
    /// `NEVER` while a renewal is in flight, and while it is not attached.
    renew_at: Time,
    /// The bound server knows the session.
    is_attached: bool,
    /// What remains to be reclaimed; `None` once the last part is sent.
    claims: Option<Unreclaimed>,
    last_used: Time,
    file: Option<OwnFile>,
}

struct GivenUp {
    id: SessionId,
    close_at: Time,
    /// Letting go of it frees the locks too.
    _file: Option<OwnFile>,
}

/// What an answer to one of the lease's calls means for the rest of the session.
pub enum Heard {
    Nothing,
    Recalls(Recalls),
    NotOpened(Error),
    Ended(EndCause),
}

/// Why a session ends.
pub enum EndCause {
    /// It holds nothing that the program believes in.
    Unused,
    /// The program gives up every lock and every wait.
    Closed,
    /// The server does not have it. If nothing was held, nothing was lost.
    Unknown(Error),
    /// An answer leaves it unknown what the server did.
    InDoubt(Error),
    RunOut,
}

impl EndCause {
    /// For a status that the call should not have had. An unknown one may mean a grant.
    #[cold]
    pub fn of_status(status: i32) -> Self {
        match status {
            NOENT => Self::Unknown(errors::unknown_session()),
            _ => Self::InDoubt(errors::unknown_status(status)),
        }
    }
}

impl Lease {
    pub fn new(profile: Profile, folder: Option<Arc<dyn ClientFolder>>) -> Self {
        Self {
            margin: margin_of(&profile),
            profile,
            folder,
            opening: None,
            open: None,
            ended: VecDeque::new(),
            closing: Vec::new(),
        }
    }

    /// How long before the server's deadline the client gives up.
    pub fn margin(&self) -> Duration {
        self.margin
    }

    #[cfg(test)]
    pub fn id(&self) -> Option<SessionId> {
        self.open.as_ref().map(|open| open.id)
    }

    /// The id to use with the bound server, once that is possible.
    pub fn attached_id(&self) -> Option<SessionId> {
        self.open.as_ref().filter(|open| open.is_attached).map(|open| open.id)
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// `NEVER` unless silence from the server will end a session.
    pub fn valid_until(&self) -> Time {
        self.open.as_ref().map_or(Time::NEVER, |open| open.valid_until)
    }

    /// When it runs out or must be renewed.
    pub fn next_deadline(&self) -> Time {
        self.open.as_ref().map_or(Time::NEVER, |open| open.valid_until.min(open.renew_at))
    }

    /// When the server may be told of the next session that was given up; else `NEVER`.
    pub fn next_close(&self) -> Time {
        self.ended.front().map_or(Time::NEVER, |ended| ended.close_at)
    }

    /// Whether any session that was given up has yet to be closed.
    pub fn has_any_to_close(&self) -> bool {
        !self.ended.is_empty() || !self.closing.is_empty()
    }

    pub fn file(&mut self) -> Option<&mut OwnFile> {
        self.open.as_mut()?.file.as_mut()
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.open.as_ref()?.file.as_ref()?.descriptor()
    }

    pub fn caches(&self) -> bool {
        self.profile.cache
    }

    pub fn has_folder(&self) -> bool {
        self.folder.is_some()
    }

    pub fn folder_has_moved(&self) -> bool {
        self.folder.as_ref().is_some_and(|folder| folder.has_moved())
    }

    /// Asks for a session, unless there is one, or one is coming, or no server can give one.
    pub fn open(&mut self, now: Time, is_exiting: bool, calls: &mut SessionCalls) -> Result<()> {
        let Some(term) = calls.term().filter(|_| !self.is_open() && self.opening.is_none()) else {
            return Ok(());
        };
        let (file, new_file) = self.folder.as_ref().map(|folder| folder.create()).transpose()?.unzip();
        self.opening = Some(new_file.map(OwnFile::new));
        if is_exiting {
            // The exit hook will not run again, so nothing may close this session.
            self.profile.lease = self.profile.lease.min(Some(DEFAULT_LEASE));
            self.margin = margin_of(&self.profile);
        }
        let profile = Box::new(self.profile.clone());
        calls.queue(now, CallPurpose::Lease(LeaseCall::Open), Message::Open { term, profile, file });
        Ok(())
    }

    pub fn mark_used(&mut self, now: Time) {
        if let Some(open) = &mut self.open {
            open.last_used = now;
        }
    }

    /// Whether a renewal is due, and no request has used the session for a while. However long the
    /// lease, that while is short: a client that exits while its server is down cannot close.
    pub fn is_idle(&self, now: Time) -> bool {
        let length = self.profile.lease.unwrap_or(DEFAULT_LEASE).min(DEFAULT_LEASE);
        self.open.as_ref().is_some_and(|open| open.renew_at <= now && now - open.last_used >= length)
    }

    pub fn renew_if_due(&mut self, now: Time, calls: &mut SessionCalls) {
        if let Some(open) = &mut self.open
            && open.renew_at <= now
        {
            assert!(open.is_attached, "a session was renewed before it was reclaimed");
            open.renew_at = Time::NEVER;
            calls.queue(now, CallPurpose::Lease(LeaseCall::Renew), Message::Renew { session: open.id });
        }
    }

    /// Validity counts from `sent_at`, the first send: a replayed reply may be older than it looks.
    pub fn answered(
        &mut self,
        now: Time,
        (call, sent_at): (LeaseCall, Time),
        answer: Result<Answer<'_>>,
        calls: &mut SessionCalls,
    ) -> Heard {
        match (call, answer) {
            (LeaseCall::Open, answer) => match self.opened(now, sent_at, answer.and_then(result_of), calls) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::NoProcedure && self.has_folder() => {
                    return Heard::NotOpened(errors::no_session_files());
                }
                Err(error) => return Heard::NotOpened(error),
            },
            (LeaseCall::Close(id), _) => self.closing.retain(|&other| other != id),
            (_, Err(error)) => return Heard::Ended(EndCause::InDoubt(error)),
            (LeaseCall::Watch, Ok(Answer { status: OK, body })) => {
                self.watch(now, calls);
                let in_doubt = |error| Heard::Ended(EndCause::InDoubt(error));
                return decode_result(body).map_or_else(in_doubt, Heard::Recalls);
            }
            (LeaseCall::Renew, Ok(Answer { status: OK, .. })) => {
                self.extend(sent_at);
                self.current().renew_at = sent_at + self.renewal_interval();
            }
            // A broken lock is out.
            (LeaseCall::Renew, Ok(Answer { status: RETRY, .. })) => {
                self.current().renew_at = sent_at + self.renewal_interval() / 4;
            }
            (LeaseCall::Reclaim, Ok(Answer { status: OK, body })) => {
                if decode_result(body) == Ok(true) {
                    self.extend(sent_at);
                }
                self.continue_reclaim(now, calls);
            }
            (_, Ok(Answer { status, .. })) => return Heard::Ended(EndCause::of_status(status)),
        }
        Heard::Nothing
    }

    fn opened(
        &mut self,
        now: Time,
        sent_at: Time,
        id: Result<SessionId>,
        calls: &mut SessionCalls,
    ) -> Result<()> {
        let mut file = self.opening.take().expect("a session was opened unasked");
        let id = id?;
        if let Some(file) = &mut file {
            file.map().map_err(|cause| Error::system("map this client's file in the local folder", cause))?;
        }
        let (valid_until, renew_at) = (self.validity(sent_at), sent_at + self.renewal_interval());
        // An open that took most of a lease is of no use, and is made again.
        if valid_until <= now + self.margin {
            self.ended.push_front(GivenUp { id, close_at: now, _file: file });
            return Ok(());
        }
        self.open = Some(OpenSession {
            id,
            valid_until,
            renew_at,
            is_attached: true,
            claims: None,
            last_used: now,
            file,
        });
        self.watch(now, calls);
        Ok(())
    }

    fn extend(&mut self, sent_at: Time) {
        let valid_until = self.validity(sent_at);
        assert!(valid_until >= self.current().valid_until, "a renewal shortened the lease");
        self.current().valid_until = valid_until;
    }

    fn watch(&mut self, now: Time, calls: &mut SessionCalls) {
        calls.queue(now, CallPurpose::Lease(LeaseCall::Watch), Message::Watch { session: self.current().id });
    }

    /// The server is gone, and its calls with it.
    pub fn detach(&mut self, calls: &mut SessionCalls) {
        self.forget_calls(calls);
        self.opening = None;
        if let Some(open) = &mut self.open {
            (open.is_attached, open.renew_at) = (false, Time::NEVER);
        }
    }

    /// Carries the open session into the term of an extended server.
    pub fn reclaim(&mut self, now: Time, claims: Unreclaimed, calls: &mut SessionCalls) {
        assert!(!self.current().is_attached, "a session was reclaimed twice in a term");
        self.current().claims = Some(claims);
        self.continue_reclaim(now, calls);
    }

    fn continue_reclaim(&mut self, now: Time, calls: &mut SessionCalls) {
        let (open, term) = (self.current(), calls.term().expect("only an extended server takes claims"));
        let Some(mut rest) = open.claims.take() else {
            (open.is_attached, open.renew_at) = (true, now);
            return self.watch(now, calls);
        };
        let (claims, attachments) = rest.take_part();
        let last = rest.plain.is_empty() && rest.attached.is_empty();
        if !last {
            open.claims = Some(rest);
        }
        let message = Message::Reclaim { term, session: open.id, claims, attachments, last };
        calls.queue(now, CallPurpose::Lease(LeaseCall::Reclaim), message);
    }

    /// Gives up the session, if there is one. The server frees its locks when it is told, at `close_at`.
    pub fn end(&mut self, close_at: Time, calls: &mut SessionCalls) -> Option<SessionId> {
        let OpenSession { id, file, .. } = self.open.take()?;
        let place = self.ended.partition_point(|ended| ended.close_at <= close_at);
        self.ended.insert(place, GivenUp { id, close_at, _file: file });
        self.forget_calls(calls);
        Some(id)
    }

    /// Closes the sessions that were to be closed by this time.
    pub fn close_ended(&mut self, now: Time, up_to: Time, calls: &mut SessionCalls) {
        while calls.term().is_some()
            && let Some(&GivenUp { id, close_at, .. }) = self.ended.front()
            && close_at <= up_to
        {
            self.ended.pop_front();
            self.closing.push(id);
            calls.queue(now, CallPurpose::Lease(LeaseCall::Close(id)), Message::Close { session: id });
        }
    }

    /// There is no server left that knows them.
    pub fn forget_ended(&mut self) {
        self.ended.clear();
    }

    fn forget_calls(&mut self, calls: &mut SessionCalls) {
        calls.forget_all();
        for id in self.closing.drain(..) {
            self.ended.push_front(GivenUp { id, close_at: Time::ZERO, _file: None });
        }
    }

    fn current(&mut self) -> &mut OpenSession {
        self.open.as_mut().expect("a session's calls are forgotten with it")
    }

    fn renewal_interval(&self) -> Duration {
        self.margin.min(MAX_RENEWAL_INTERVAL)
    }

    fn validity(&self, sent_at: Time) -> Time {
        self.profile.lease.map_or(Time::NEVER, |lease| sent_at + (lease - self.margin))
    }
}

fn margin_of(profile: &Profile) -> Duration {
    profile.lease.unwrap_or(DEFAULT_LEASE) / 5
}

fn result_of<T: Decode>(answer: Answer<'_>) -> Result<T> {
    if answer.status == OK { decode_result(answer.body) } else { Err(errors::unknown_status(answer.status)) }
}

type ClaimedHold = (Name, Mode, Token);

/// The holds that a session carries into a new term, a message at a time.
#[derive(Default)]
pub struct Unreclaimed {
    plain: Vec<ClaimedHold>,
    attached: Vec<(ClaimedHold, Attachment)>,
}

impl Unreclaimed {
    pub fn push(&mut self, claim: ClaimedHold, attachment: Option<&Attachment>) {
        match attachment {
            Some(attachment) => self.attached.push((claim, attachment.clone())),
            None => self.plain.push(claim),
        }
    }

    fn take_part(&mut self) -> (Vec<ClaimedHold>, Vec<Attachment>) {
        if self.attached.is_empty() {
            let rest = self.plain.len().saturating_sub(MAX_NAMES_PER_MESSAGE);
            return (self.plain.split_off(rest), Vec::new());
        }
        self.attached.drain(self.attached.len().saturating_sub(MAX_ATTACHMENTS_PER_MESSAGE)..).unzip()
    }
}
