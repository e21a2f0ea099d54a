//! The message that each op sends to a server of ours.

use super::calls::{CallPurpose, Outlet, SessionCalls};
use super::op::{InFlight, Op, OpKind, OpStage};
use super::postponed::Postponed;
use crate::lock::protocol::messages::{self, Message, RequestNumber, SessionId};
use crate::rpc::Encode;
use crate::sys::Time;

/// Arguments that are written from an op's own fields, with no [`Message`] made of them.
struct Written<F>(F);

impl<F: Fn(&mut Vec<u8>) -> u32> Encode for Written<F> {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0(out);
    }
}

#[inline]
pub fn send_op(
    now: Time,
    op: &mut Op,
    session: SessionId,
    postponed: &mut Postponed,
    calls: &mut SessionCalls,
    out: &mut impl Outlet,
) {
    let (purpose, request) = (CallPurpose::Op(op.id), RequestNumber(op.id.0));
    op.stage = OpStage::Sent;
    match &mut op.kind {
        OpKind::Acquire(acquire) => {
            let carried = postponed.take_for_acquire(now);
            acquire.in_flight = carried.map(|carried| Box::new(InFlight { carried, recalls: Vec::new() }));
            let releases = acquire.in_flight.as_ref().map_or(&[][..], |in_flight| &in_flight.carried);
            let (head, terms) = ((session, request, acquire.is_try), acquire.terms.as_deref());
            let write = |out: &mut _| messages::write_acquire(out, releases, head, &acquire.locks, terms);
            out(
                calls.begin(now, purpose, false),
                messages::acquire_procedure(releases, terms),
                &Written(write),
            );
        }
        OpKind::Release(grants) => {
            let write = |out: &mut _| messages::write_release(out, session, grants);
            out(calls.begin(now, purpose, true), messages::RELEASE, &Written(write));
        }
        OpKind::Amend(name, token, amendment) => {
            let (name, token, amendment) = (name.clone(), *token, (**amendment).clone());
            calls.send(now, purpose, &Message::Amend { session, name, token, amendment }, out);
        }
        OpKind::Observe(observe) => calls.send(now, purpose, &observe.message(request), out),
        OpKind::Query(message) => calls.send(now, purpose, message, out),
    }
}

#[cold]
pub fn send_cancel(
    now: Time,
    op: &Op,
    session: Option<SessionId>,
    calls: &mut SessionCalls,
    out: &mut impl Outlet,
) {
    assert!(op.cancelled.is_some(), "an op was sent twice");
    let (purpose, request) = (CallPurpose::Cancel(op.id), RequestNumber(op.id.0));
    if !op.needs_session() {
        calls.send(now, purpose, &Message::Unobserve { request }, out);
    } else if let Some(session) = session {
        calls.send(now, purpose, &Message::Cancel { session, request }, out);
    }
}
