//! Knows of each call whether it ran and what its caller was told, and checks the one against the other.

use std::collections::BTreeMap;

use super::env::{FAILING, MS, POOLED, UNKNOWN};
use crate::rpc::protocol::marshal::Reader;
use crate::rpc::protocol::wire::{self, Lane, Nonce, RequestHeader, Xid};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

crate::simulation::paths! {
    Answered,
    AnsweredAfterCopy,
    AnsweredAsClassic,
    AnsweredAfterRebinding,
    HandlerFailed,
    DuplicateRecognised,
    RefusedAsOverloaded,
    RefusedByFullQueue,
    RefusedByStoppingServer,
    RefusedAfterCopy,
    NoProcedure,
    NeverSent,
    Denied,
    DeniedAfterRunning,
    ForgottenAfterRunning,
    RestartedAfterRunning,
    TimedOutAfterRunning,
    CancelledAfterRunning,
    CancelledUnsent,
    CancelHeardBeforeStart,
    DroppedFromQueue,
}

struct Record {
    procedure: u32,
    deadline: Time,
    /// How many copies have reached a server.
    copies: u32,
    /// The latest time at which a server may start it.
    wanted_until: Time,
    is_cancel_heard: bool,
    has_run: bool,
    has_ended: bool,
    is_said_not_to_have_run: bool,
}

#[derive(Default)]
pub struct Oracle {
    pub coverage: Coverage,
    calls: Vec<Record>,
    /// The serial numbers of extended clients' calls, by the names that a cancel gives them.
    serials: BTreeMap<(Nonce, Lane, Xid), usize>,
}

impl Oracle {
    /// Returns the call's serial number.
    pub fn begin(&mut self, procedure: u32, deadline: Time) -> u32 {
        self.calls.push(Record {
            procedure,
            deadline,
            copies: 0,
            wanted_until: Time::ZERO,
            is_cancel_heard: false,
            has_run: false,
            has_ended: false,
            is_said_not_to_have_run: false,
        });
        self.calls.len() as u32 - 1
    }

    /// A frame reaches the server. If connections may have other names, it may be refused unread.
    pub fn request_arrives(&mut self, frame: &[u8], sent_at: Time, may_be_denied: bool) {
        let (request, body) = wire::split_frame::<RequestHeader>(frame);
        let (name, is_extended) =
            ((request.clt_nonce, request.lane(), request.xid), request.clt_nonce.0 >> 31 == 1);
        if (POOLED..=UNKNOWN).contains(&request.procedure) {
            let serial = Reader::new(body).read_last::<u32>().unwrap() as usize;
            let call = &mut self.calls[serial];
            // The time left is rounded up, and the server cannot know how long the trip took.
            let until = call.deadline.max(sent_at) + (Time::now() - sent_at) + 3 * MS;
            call.wanted_until = if is_extended { call.wanted_until.max(until) } else { Time::NEVER };
            call.copies += 1;
            if is_extended {
                self.serials.insert(name, serial);
            }
        } else if request.procedure == wire::FORGET
            && !may_be_denied
            && let Some(&serial) = self.serials.get(&name)
        {
            self.calls[serial].is_cancel_heard = true;
            self.coverage.reach_if(!self.calls[serial].has_run, Path::CancelHeardBeforeStart);
        }
    }

    pub fn run(&mut self, serial: u32) {
        trace!("call {serial} runs");
        let call = &mut self.calls[serial as usize];
        assert!(!call.has_run, "call {serial} ran twice");
        assert!(!call.is_said_not_to_have_run, "call {serial} ran after its caller was told that it did not");
        assert!(!call.is_cancel_heard, "call {serial} started after the server had heard of its cancel");
        assert!(
            Time::now() <= call.wanted_until,
            "call {serial} started after its caller's time had run out"
        );
        call.has_run = true;
    }

    /// Its client has been closed, so nothing is said of it.
    pub fn abandon(&mut self, serial: u32) {
        self.calls[serial as usize].has_ended = true;
    }

    /// What is said here is what the table in `docs/rpc.md` says.
    pub fn end(&mut self, serial: u32, result: &Result<u32>, is_classic: bool) {
        trace!("call {serial} ends with {result:?}");
        let call = &mut self.calls[serial as usize];
        assert!(!call.has_ended, "call {serial} ended twice");
        call.has_ended = true;
        let (has_run, has_copies) = (call.has_run, call.copies > 1);
        let error = match result {
            Ok(value) => {
                assert!(has_run && *value == serial, "call {serial} got the result of call {value}");
                self.coverage.reach(if has_copies { Path::AnsweredAfterCopy } else { Path::Answered });
                return self.coverage.reach_if(is_classic, Path::AnsweredAsClassic);
            }
            Err(error) => error,
        };
        let (path, may_have_run) = match error.kind() {
            // Our client takes a server without the extensions for the lab's, which has no refusals of its own.
            ErrorKind::Handler if is_classic => return,
            ErrorKind::Handler => {
                assert!(has_run && call.procedure == FAILING, "call {serial} is said to have run and failed");
                (Path::HandlerFailed, true)
            }
            ErrorKind::Timeout => (Path::TimedOutAfterRunning, true),
            ErrorKind::Cancelled if says(error, "did not run") => (Path::CancelledUnsent, false),
            ErrorKind::Cancelled => (Path::CancelledAfterRunning, true),
            ErrorKind::ServerRestarted => (Path::RestartedAfterRunning, true),
            ErrorKind::Forgotten if says(error, "sent again") => (Path::DeniedAfterRunning, true),
            ErrorKind::Forgotten => (Path::ForgottenAfterRunning, true),
            ErrorKind::Limit if has_copies => (Path::RefusedAfterCopy, false),
            ErrorKind::Limit if says(error, "is full") => (Path::RefusedByFullQueue, false),
            ErrorKind::Limit => (Path::RefusedAsOverloaded, false),
            ErrorKind::Unreachable if says(error, "stopping") => (Path::RefusedByStoppingServer, false),
            ErrorKind::Unreachable => (Path::NeverSent, false),
            ErrorKind::NoProcedure => (Path::NoProcedure, false),
            ErrorKind::Denied => (Path::Denied, false),
            _ => panic!("call {serial} has no reason to end with {error:?}"),
        };
        assert!(may_have_run || !has_run, "call {serial} ran, and is said not to have: {error:?}");
        call.is_said_not_to_have_run = !may_have_run;
        self.coverage.reach_if(has_run == may_have_run, path);
    }

    /// Just after the clients' timers have run.
    pub fn check_deadlines(&self) {
        let overdue = self.calls.iter().position(|call| !call.has_ended && call.deadline + MS < Time::now());
        assert_eq!(overdue, None, "this call has outlived its deadline");
    }

    pub fn have_all_ended(&self) -> bool {
        self.calls.iter().all(|call| call.has_ended)
    }
}

fn says(error: &Error, words: &str) -> bool {
    error.to_string().contains(words)
}
