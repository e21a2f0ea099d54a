//! The client's side of its session: opening, renewing, reclaiming and losing it.

use std::time::Duration;

use super::{DEFAULT_LEASE, Output, Purpose, Session};
use crate::limits::MAX_NAMES_PER_MESSAGE;
use crate::lock::protocol::messages::{Message, SessionId};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// Only a renewal shows that a server has gone silent, and its successor waits for every client.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

pub struct Lease {
    pub id: SessionId,
    /// A margin before the earliest moment at which the server may end the session.
    pub valid_until: Time,
    /// `NEVER` while a renewal is in flight, and while the link does not know the session.
    renew_at: Time,
    attached: bool,
    /// What remains to be reclaimed; `None` once the last part is sent.
    claims: Option<Vec<(Name, Mode, Token)>>,
    pub last_used: Time,
}

impl Lease {
    pub fn next_deadline(&self) -> Time {
        self.valid_until.min(self.renew_at)
    }

    pub fn detach(&mut self) {
        (self.attached, self.renew_at) = (false, Time::NEVER);
    }

    /// The id to use on the present link, once that is possible.
    pub fn attached_id(&self) -> Option<SessionId> {
        self.attached.then_some(self.id)
    }
}

impl Session {
    /// How long before the server's deadline the client gives up.
    pub fn margin(&self) -> Duration {
        self.life() / 5
    }

    fn renewal_interval(&self) -> Duration {
        self.margin().min(MAX_RENEWAL_INTERVAL)
    }

    fn life(&self) -> Duration {
        self.profile.lease.unwrap_or(DEFAULT_LEASE)
    }

    /// Counts from the first send: a replayed reply may be older than it looks.
    fn validity(&self, sent_at: Time) -> Time {
        self.profile.lease.map_or(Time::NEVER, |lease| sent_at + (lease - self.margin()))
    }

    pub(super) fn attached_id(&self) -> Option<SessionId> {
        self.lease.as_ref().and_then(Lease::attached_id)
    }

    pub(super) fn lease_has_run_out(&self, now: Time) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.valid_until <= now)
    }

    pub(super) fn check_lease(&mut self, now: Time) {
        if self.lease_has_run_out(now) {
            self.lose_session(
                now,
                &ErrorKind::Lost.because("the lease ran out, because the server was not heard from in time"),
            );
        }
    }

    pub(super) fn open(&mut self, now: Time) {
        if let Some(term) = self.term().filter(|_| self.lease.is_none() && !self.opening) {
            self.opening = true;
            self.call(now, Purpose::Open, Message::Open { term, profile: Box::new(self.profile.clone()) });
        }
    }

    pub(super) fn opened(&mut self, now: Time, sent_at: Time, id: Result<SessionId>) {
        self.opening = false;
        match id {
            // An open that took most of a lease is of no use, and is made again.
            Ok(id) if self.closed || self.validity(sent_at) <= now + self.margin() => {
                self.farewells.push_front((now, id))
            }
            Ok(id) => {
                let (valid_until, renew_at) = (self.validity(sent_at), sent_at + self.renewal_interval());
                self.lease =
                    Some(Lease { id, valid_until, renew_at, attached: true, claims: None, last_used: now });
                self.watch(now);
            }
            // The server has forgotten this RPC client, idle for so long; a new link mends that.
            Err(error) if error.kind() == ErrorKind::Forgotten => self.disconnect(now),
            Err(error) => self.fail_ops(now, &error, |op| op.needs_session()),
        }
    }

    pub(super) fn watch(&mut self, now: Time) {
        if let Some(session) = self.attached_id() {
            self.call(now, Purpose::Watch, Message::Watch { session });
        }
    }

    /// A session that has been idle for a whole lease is closed instead, so an idle client costs
    /// no traffic and delays no restart.
    pub(super) fn renew_if_due(&mut self, now: Time) {
        let (life, unused) = (self.life(), self.holds.grant_count == 0 && self.ops.is_empty());
        let Some(lease) = self.lease.as_mut().filter(|lease| lease.renew_at <= now) else { return };
        if unused && now - lease.last_used >= life {
            return self.end_session(now);
        }
        lease.renew_at = Time::NEVER;
        let session = lease.id;
        self.call(now, Purpose::Renew, Message::Renew { session });
    }

    pub(super) fn renewed(&mut self, sent_at: Time, extended: bool) {
        let (valid_until, interval) = (self.validity(sent_at), self.renewal_interval());
        let Some(lease) = &mut self.lease else { return };
        if extended {
            (lease.valid_until, lease.renew_at) = (valid_until, sent_at + interval);
        } else {
            lease.renew_at = sent_at + interval / 4;
        }
    }

    pub(super) fn begin_reclaim(&mut self, now: Time) {
        let Some(lease) = &mut self.lease else { return };
        lease.claims =
            Some(self.holds.grants().map(|(name, grant)| (name.clone(), grant.mode, grant.token)).collect());
        self.continue_reclaim(now);
    }

    pub(super) fn continue_reclaim(&mut self, now: Time) {
        let Some(term) = self.term() else { return self.session_refused(now) };
        let Some(lease) = &mut self.lease else { return };
        let Some(rest) = &mut lease.claims else {
            (lease.attached, lease.renew_at) = (true, now);
            self.watch(now);
            return self.renew_if_due(now);
        };
        let claims = rest.split_off(rest.len().saturating_sub(MAX_NAMES_PER_MESSAGE));
        let last = lease.claims.take_if(|rest| rest.is_empty()).is_some();
        let session = lease.id;
        self.call(now, Purpose::Reclaim, Message::Reclaim { term, session, claims, last });
    }

    /// The server does not know the session. If nothing was held, nothing was lost, and the
    /// acquires that it never queued start again.
    pub(super) fn session_refused(&mut self, now: Time) {
        let error = ErrorKind::Lost.because("the server does not know this client's session; it ran out, or the server restarted without its state");
        if self.holds.grant_count > 0 {
            return self.lose_session(now, &error);
        }
        self.end_session(now);
        self.fail_ops(now, &error, |op| op.is_release());
        self.unsend_ops(now);
    }

    /// Final: the session is never renewed or reclaimed again, so others can have its locks.
    pub(super) fn lose_session(&mut self, now: Time, cause: &Error) {
        let Some(lease) = self.lease.take() else { return };
        log::warn!("session {} is lost: {cause}", lease.id);
        self.farewells.push_back((now + self.margin(), lease.id));
        self.forget_calls();
        self.report_all_lost();
        let error = if cause.kind() == ErrorKind::Denied {
            cause.clone()
        } else {
            ErrorKind::Lost.because(cause.to_string())
        };
        self.fail_ops(now, &error, |op| op.needs_session());
        self.unsend_ops(now);
    }

    /// For a session that holds nothing that the program believes in.
    pub(super) fn end_session(&mut self, now: Time) {
        if let Some(lease) = self.lease.take() {
            self.farewells.push_front((now, lease.id));
            self.forget_calls();
        }
    }

    pub(super) fn say_farewells(&mut self, now: Time) {
        while let Some(&(_, session)) =
            self.farewells.front().filter(|(at, _)| *at <= now && self.link.is_some())
        {
            self.farewells.pop_front();
            if self.term().is_some() {
                self.call(now, Purpose::Farewell(session), Message::Close { session });
            }
        }
    }

    pub(super) fn report_all_lost(&mut self) {
        self.breaking.clear();
        self.cache_order.clear();
        let lost = self.holds.lose_all();
        self.outputs.extend(lost.into_iter().map(|(name, token)| Output::Lost {
            name,
            token,
            broken: false,
        }));
    }
}
