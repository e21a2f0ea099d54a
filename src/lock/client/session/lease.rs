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
use std::sync::Arc;
use std::time::Duration;

use super::errors;
use crate::limits::{DEFAULT_LEASE, MAX_ATTACHMENTS_PER_MESSAGE, MAX_NAMES_PER_MESSAGE};
use crate::lock::protocol::messages::{
    Message, NOENT, OK, Profile, RETRY, Recalls, SessionId, Term, decode_result,
};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::session_file::{ClientFolder, Marks, OwnFile};
use crate::lock::protocol::terms::Attachment;
use crate::lock::protocol::word::{Offer, SharedWord, WordInbox};
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// Only a renewal shows that a server has gone silent, and its successor waits for every client.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Lease {
    profile: Profile,
    margin: Duration,
    /// On `local:`, where each session has a file unless it is for another process.
    folder: Option<Arc<dyn ClientFolder>>,
    has_files: bool,
    /// On `unix:`, where the words come from.
    inbox: Option<WordInbox>,
    /// With the file of the session that is to come.
    opening: Option<Option<OwnFile>>,
    open: Option<OpenSession>,
    ended: Vec<EndedSession>,
    /// The calls that have yet to be made.
    due: VecDeque<(LeaseCall, Message)>,
}

struct OpenSession {
    id: SessionId,
    valid_until: Time,
    /// `NEVER` while a renewal is in flight, and while it is not attached.
    renew_at: Time,
    /// The bound server knows the session.
    is_attached: bool,
    /// The parts of its reclaim that have yet to be sent, the next at the end.
    reclaims: Vec<Message>,
    last_used: Time,
    file: Option<OwnFile>,
}

/// One that has yet to be closed.
struct EndedSession {
    id: SessionId,
    /// `None` once the bound server has been asked to.
    close_at: Option<Time>,
    /// Letting go of it frees the locks too.
    file: Option<OwnFile>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseCall {
    Open,
    Reclaim,
    Renew,
    Watch,
    Close(SessionId),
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
    /// After a panic nothing renews the lease.
    Panicked,
    /// The client's path leads to another folder. If it leads to none, what it holds is lost, for this reason.
    FolderGone(Option<Error>),
}

impl EndCause {
    /// For an answer that the call should not have had. An unknown status may mean a grant.
    #[cold]
    pub fn of(answer: Result<Answer<'_>>) -> Self {
        match answer {
            Ok(Answer { status: NOENT, .. }) => Self::Unknown(errors::unknown_session()),
            Ok(Answer { status, .. }) => Self::InDoubt(errors::unknown_status(status)),
            Err(error) => Self::InDoubt(error),
        }
    }
}

/// The holds that a session carries into a new term.
#[derive(Default)]
pub struct Unreclaimed {
    pub plain: Vec<(Name, Mode, Token)>,
    pub attached: Vec<((Name, Mode, Token), Attachment)>,
}

impl Lease {
    pub fn new(
        profile: Profile,
        folder: Option<Arc<dyn ClientFolder>>,
        has_files: bool,
        inbox: Option<WordInbox>,
    ) -> Self {
        let margin = margin_of(&profile);
        Self {
            profile,
            margin,
            folder,
            has_files,
            inbox,
            opening: None,
            open: None,
            ended: Vec::new(),
            due: VecDeque::new(),
        }
    }

    /// How long before the server's deadline the client gives up.
    pub fn margin(&self) -> Duration {
        self.margin
    }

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

    /// Whether a session is open, or has yet to be closed.
    pub fn needs_server(&self) -> bool {
        self.is_open() || !self.ended.is_empty()
    }

    /// `NEVER` unless silence from the server will end a session.
    pub fn valid_until(&self) -> Time {
        self.open.as_ref().map_or(Time::NEVER, |open| open.valid_until)
    }

    /// When it runs out or must be renewed.
    pub fn next_deadline(&self) -> Time {
        self.open.as_ref().map_or(Time::NEVER, |open| open.valid_until.min(open.renew_at))
    }

    /// When the server may be told of the next session that has ended; else `NEVER`.
    #[inline]
    pub fn next_close(&self) -> Time {
        self.ended.iter().filter_map(|ended| ended.close_at).fold(Time::NEVER, Time::min)
    }

    pub fn file(&self) -> Option<&OwnFile> {
        self.open.as_ref()?.file.as_ref()
    }

    /// For a session that has a file.
    pub fn read_marks(&mut self) -> Marks {
        self.current().file.as_mut().expect("marks are in a file").read_marks()
    }

    pub fn word(&mut self, offer: Offer, token: Token) -> Option<SharedWord> {
        match &mut self.current().file {
            Some(file) => file.word(offer, token),
            None => self.inbox.as_mut()?.word(offer, token),
        }
    }

    /// Whether the client's path has stopped leading to its folder.
    pub fn has_moved(&self) -> bool {
        self.folder().is_some_and(ClientFolder::has_moved)
    }

    pub fn caches(&self) -> bool {
        self.profile.cache
    }

    pub fn folder(&self) -> Option<&dyn ClientFolder> {
        self.folder.as_deref()
    }

    #[inline]
    pub fn has_call(&self, now: Time) -> bool {
        !self.due.is_empty() || self.next_close() <= now
    }

    #[cold]
    pub fn next_call(&mut self, now: Time) -> (LeaseCall, Message) {
        if let Some(ended) = self.ended.iter_mut().find(|ended| ended.close_at.is_some_and(|at| at <= now)) {
            (ended.close_at, ended.file) = (None, None);
            return (LeaseCall::Close(ended.id), Message::Close { session: ended.id });
        }
        self.due.pop_front().expect("a call is due")
    }

    /// Asks for a session, unless there is one, or one is coming.
    pub fn open(&mut self, term: Term, is_running: bool) -> Result<()> {
        if self.is_open() || self.opening.is_some() {
            return Ok(());
        }
        let folder = self.folder().filter(|_| self.has_files);
        let (file, new_file) = folder.map(ClientFolder::create).transpose()?.unzip();
        self.opening = Some(new_file.map(OwnFile::new));
        if !is_running {
            // The exit hook will not run again, so nothing may close this session.
            self.profile.lease = self.profile.lease.min(Some(DEFAULT_LEASE));
            self.margin = margin_of(&self.profile);
        }
        self.due.push_back((
            LeaseCall::Open,
            Message::Open { term, profile: Box::new(self.profile.clone()), file },
        ));
        Ok(())
    }

    /// Validity counts from `sent_at`, the first send: a replayed reply may be older than it looks.
    pub fn opened(&mut self, now: Time, sent_at: Time, answer: Result<Answer<'_>>) -> Result<()> {
        let mut file = self.opening.take().expect("a session was opened unasked");
        let id = match answer {
            Ok(Answer { status: OK, body }) => decode_result(body)?,
            Ok(Answer { status, .. }) => return Err(errors::unknown_status(status)),
            Err(error) if error.kind() == ErrorKind::NoProcedure && file.is_some() => {
                return Err(errors::no_session_files());
            }
            Err(error) => return Err(error),
        };
        if let Some(file) = &mut file {
            file.map().map_err(|cause| Error::system("map this client's file in the local folder", cause))?;
        }
        let (valid_until, renew_at) = (self.validity(sent_at), sent_at + self.renewal_interval());
        // An open that took most of a lease is of no use, and is made again.
        if valid_until <= now + self.margin {
            self.ended.push(EndedSession { id, close_at: Some(now), file });
            return Ok(());
        }
        let reclaims = Vec::new();
        self.open = Some(OpenSession {
            id,
            valid_until,
            renew_at,
            is_attached: true,
            reclaims,
            last_used: now,
            file,
        });
        self.watch();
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

    pub fn renew_if_due(&mut self, now: Time) {
        if let Some(open) = &mut self.open
            && open.renew_at <= now
        {
            assert!(open.is_attached, "a session was renewed before it was reclaimed");
            open.renew_at = Time::NEVER;
            self.due.push_back((LeaseCall::Renew, Message::Renew { session: open.id }));
        }
    }

    /// For any call but the open. A watch brings recalls.
    pub fn answered(
        &mut self,
        now: Time,
        call: LeaseCall,
        sent_at: Time,
        answer: Result<Answer<'_>>,
    ) -> Result<Option<Recalls>, EndCause> {
        match (call, answer) {
            (LeaseCall::Close(id), _) => self.ended.retain(|ended| ended.id != id),
            (LeaseCall::Watch, Ok(Answer { status: OK, body })) => {
                self.watch();
                return decode_result(body).map(Some).map_err(EndCause::InDoubt);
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
                self.continue_reclaim(now);
            }
            (_, answer) => return Err(EndCause::of(answer)),
        }
        Ok(None)
    }

    fn extend(&mut self, sent_at: Time) {
        let valid_until = self.validity(sent_at);
        assert!(valid_until >= self.current().valid_until, "a renewal shortened the lease");
        self.current().valid_until = valid_until;
    }

    fn watch(&mut self) {
        let session = self.current().id;
        self.due.push_back((LeaseCall::Watch, Message::Watch { session }));
    }

    /// Carries the open session into a new term, a message at a time.
    pub fn reclaim(&mut self, now: Time, term: Term, Unreclaimed { mut plain, mut attached }: Unreclaimed) {
        let open = self.current();
        assert!(!open.is_attached, "a session was reclaimed twice in a term");
        open.reclaims.clear();
        while open.reclaims.is_empty() || !plain.is_empty() || !attached.is_empty() {
            let (claims, attachments) = if plain.is_empty() {
                attached.drain(attached.len().saturating_sub(MAX_ATTACHMENTS_PER_MESSAGE)..).unzip()
            } else {
                (plain.split_off(plain.len().saturating_sub(MAX_NAMES_PER_MESSAGE)), Vec::new())
            };
            let last = open.reclaims.is_empty();
            open.reclaims.push(Message::Reclaim { term, session: open.id, claims, attachments, last });
        }
        self.continue_reclaim(now);
    }

    fn continue_reclaim(&mut self, now: Time) {
        let open = self.current();
        if let Some(part) = open.reclaims.pop() {
            return self.due.push_back((LeaseCall::Reclaim, part));
        }
        (open.is_attached, open.renew_at) = (true, now);
        self.watch();
    }

    /// Its calls are forgotten, so each server that comes next must be told everything again.
    pub fn detach(&mut self) {
        self.due.clear();
        self.opening = None;
        if let Some(open) = &mut self.open {
            (open.is_attached, open.renew_at) = (false, Time::NEVER);
        }
        for ended in &mut self.ended {
            ended.close_at.get_or_insert(Time::ZERO);
        }
    }

    /// Gives up the open session. The server frees its locks when it is told, at `close_at`.
    pub fn end(&mut self, close_at: Time) {
        let OpenSession { id, file, .. } = self.open.take().expect("a session ends once");
        self.ended.push(EndedSession { id, close_at: Some(close_at), file });
    }

    /// For a program that is done with its lost locks.
    pub fn waive_margins(&mut self) {
        for close_at in self.ended.iter_mut().filter_map(|ended| ended.close_at.as_mut()) {
            *close_at = Time::ZERO;
        }
    }

    /// There is no server left that knows them.
    pub fn forget_ended(&mut self) {
        self.ended.clear();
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
