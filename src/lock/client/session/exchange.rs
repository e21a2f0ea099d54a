//! Sending requests to the server, and what its answers mean.

use super::ops::{Op, Stage, Task, gave_up, gave_up_in_outage};
use super::{Binding, Done, OpId, Purpose, Session, holds, unknown_status};
use crate::lock::protocol::messages::{Granted, Message, NOENT, OK, RETRY, decode_result};
use crate::lock::protocol::name::{Grants, Mode, Name};
use crate::rpc::protocol::wire::{Answer, printable};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

impl Session {
    pub(super) fn start_release(&mut self, now: Time, grants: Grants) -> OpId {
        let id = self.add_op(now, Task::Release(grants));
        self.ask_server(now, id);
        id
    }

    pub(super) fn ask_server(&mut self, now: Time, id: OpId) {
        let Some(op) = self.ops.get_mut(&id) else { return };
        op.stage = Stage::Unsent;
        for (name, _) in op.locks() {
            let entry = self.holds.entry(name);
            entry.asking += 1;
            entry.asking_alone += u32::from(op.locks().len() == 1);
        }
        self.send(now, id);
    }

    pub(super) fn send_unsent(&mut self, now: Time) {
        self.say_farewells(now);
        if !self.unsent.is_empty() {
            std::mem::take(&mut self.unsent).into_iter().for_each(|id| self.send(now, id));
        }
    }

    fn send(&mut self, now: Time, id: OpId) {
        let session = self.attached_id();
        let Some(op) = self.ops.get_mut(&id) else { return };
        let message = match (&op.task, self.link, session) {
            (task, Some(Binding::Classic { clt, .. }), _) => match task {
                Task::Acquire { locks, .. } => {
                    classic_id(locks, op.timer != Time::NEVER).map(|lid| Message::ClassicAcquire { clt, lid })
                }
                Task::Release(grants) => {
                    grants[0].0.id().map(|lid| Message::ClassicRelease { clt, lid }).ok_or_else(unsupported)
                }
                Task::Query(message @ Message::ClassicStat { .. }) => Ok(message.clone()),
                Task::Query(_) => Err(unsupported()),
            },
            (Task::Query(message), Some(Binding::Extended { version, .. }), _) => {
                message.check_version(version).map(|()| message.clone())
            }
            (Task::Acquire { locks, is_try, .. }, _, Some(session)) => {
                Ok(Message::Acquire { session, request: id, is_try: *is_try, locks: locks.clone() })
            }
            (Task::Release(grants), _, Some(session)) => {
                Ok(Message::Release { session, grants: grants.clone() })
            }
            _ => {
                self.unsent.insert(id);
                if op.needs_session() {
                    self.open(now);
                }
                return;
            }
        };
        match message {
            Ok(message) => {
                op.stage = Stage::Sent;
                self.lease.iter_mut().for_each(|lease| lease.last_used = now);
                self.call(now, Purpose::Op(id), message);
            }
            Err(error) => self.finish(now, id, Err(error)),
        }
    }

    pub(super) fn op_answered(&mut self, now: Time, id: OpId, answer: Result<Answer<'_>>) {
        let Some(op) = self.ops.get(&id) else { return };
        let classic = self.term().is_none();
        let result = match (&op.task, answer) {
            // What the server did is unknown, so only the end of the session puts things right.
            (_, Err(error))
                if error.kind() == ErrorKind::Forgotten && self.lease.is_some() && op.needs_session() =>
            {
                return self.lose_session(now, &error);
            }
            (Task::Query(_), Err(error))
                if error.kind() == ErrorKind::Forgotten && self.lease.is_none() && !classic =>
            {
                return self.disconnect(now);
            }
            (_, Err(error)) => Err(error),
            (Task::Query(_), Ok(Answer { status, body })) => Ok(Done::Answer { status, body: body.into() }),
            (_, Ok(Answer { status: NOENT, .. })) if !classic => return self.session_refused(now),
            (Task::Release(_), Ok(Answer { status: OK, .. })) => Ok(Done::Released),
            (Task::Acquire { .. }, Ok(Answer { status: OK, .. })) if classic => {
                return self.granted(now, id, Granted { token: 0, cached: false });
            }
            (Task::Acquire { .. }, Ok(answer @ Answer { status: OK, .. })) => {
                match decode_result(answer.body) {
                    Ok(granted) => return self.granted(now, id, granted),
                    Err(error) => return self.lose_session(now, &error),
                }
            }
            (
                Task::Acquire { locks, cancelled: None | Some(ErrorKind::Retry), .. },
                Ok(Answer { status: RETRY, body }),
            ) if self.names_outages() && !body.is_empty() => {
                Err(match decode_result::<Option<String>>(body) {
                    Ok(Some(outage)) => gave_up_in_outage(locks, &printable(outage.as_bytes())),
                    Ok(None) => gave_up(locks, ErrorKind::Retry),
                    Err(error) => error,
                })
            }
            (Task::Acquire { locks, cancelled, .. }, Ok(Answer { status: RETRY, .. })) => {
                Err(gave_up(locks, cancelled.unwrap_or(ErrorKind::Retry)))
            }
            // It may mean a grant, so only the end of the session puts things right.
            (_, Ok(Answer { status, .. })) if !classic => {
                return self.lose_session(now, &unknown_status(status));
            }
            (_, Ok(Answer { status, .. })) => Err(ErrorKind::from_code(status)
                .unwrap_or(ErrorKind::Rpc)
                .because(format!("the server answered with status {status}"))),
        };
        self.finish(now, id, result);
    }

    fn granted(&mut self, now: Time, id: OpId, granted: Granted) {
        let Some(Op { task: Task::Acquire { locks, user, .. }, reported, .. }) = self.ops.get(&id) else {
            return;
        };
        let (locks, user, token) = (locks.clone(), *user, granted.token);
        let broken =
            locks.iter().find(|(name, _)| token != 0 && self.holds.entries[name].broken_up_to >= token);
        if *reported || broken.is_some() {
            let error = holds::lost(&broken.unwrap_or(&locks[0]).0);
            self.start_release(now, locks.into_iter().map(|(name, _)| (name, token)).collect());
            return self.finish(now, id, Err(error));
        }
        self.take_grant(now, &locks, granted, user);
        self.finish(now, id, Ok(Done::Token(token)));
    }

    /// Their calls were forgotten. Those that still want their locks will ask again.
    pub(super) fn unsend_ops(&mut self, now: Time) {
        for id in self.select_ops(Op::was_sent) {
            let Some(op) = self.ops.get_mut(&id) else { continue };
            op.stage = Stage::Unsent;
            match &op.task {
                Task::Acquire { locks, cancelled: Some(ErrorKind::Retry), .. } => {
                    let error = gave_up_in_outage(locks, "the server restarted or stood down meanwhile");
                    self.finish(now, id, Err(error));
                }
                &Task::Acquire { cancelled: Some(why), .. } => self.stop_waiting(now, id, why),
                _ => _ = self.unsent.insert(id),
            }
        }
    }
}

pub fn classic_id(locks: &[(Name, Mode)], may_stop_waiting: bool) -> Result<u64> {
    match locks {
        [(name, Mode::Exclusive)] if !may_stop_waiting => name.id().ok_or_else(unsupported),
        _ => Err(unsupported()),
    }
}

pub fn unsupported() -> Error {
    ErrorKind::Unsupported.because("this is a classic lab server, which supports only a waiting acquire, release and stat of one numbered lock")
}
