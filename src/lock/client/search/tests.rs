use super::*;
use crate::lock::client::session::{Postponed, Recipient, SessionOptions};
use crate::lock::protocol::messages::{Message, Term};

const MS: Duration = Duration::from_millis(1);

/// A search among ports 1 to `servers`, whose probes are answered by the test.
struct SearchScript {
    search: ServerSearch,
    session: ClientSession,
    now: Time,
}

impl SearchScript {
    fn new(servers: u16) -> Self {
        let search = ServerSearch::new((1..=servers).map(server).collect(), None);
        Self {
            search,
            session: ClientSession::new(Time::ZERO, SessionOptions::default(), None, Postponed::new()),
            now: Time::ZERO,
        }
    }

    /// Bound to the first server in term 1, which has since left a call unanswered for too long.
    fn stalled(servers: u16) -> Self {
        let mut script = Self::new(servers);
        script.probe(1, active(1));
        script.session.query(script.now, Message::GrantCount, Recipient::Queue).unwrap();
        script.session.take_calls(script.now);
        assert_eq!(script.poll(), ProbeStep::Wait(Time::NEVER));
        script.now = script.now + 1000 * MS;
        script
    }

    fn poll(&mut self) -> ProbeStep {
        self.search.poll(self.now, &self.session)
    }

    #[track_caller]
    fn probe(&mut self, expected: u16, found: Result<ProbeResult>) -> ProbeVerdict {
        let step = self.poll();
        assert!(matches!(&step, ProbeStep::Probe { server: it, .. } if *it == server(expected)), "{step:?}");
        let verdict = self.search.probed(self.now, &mut self.session, found);
        if verdict == ProbeVerdict::Connect {
            self.session.take_calls(self.now);
        }
        verdict
    }

    #[track_caller]
    fn pause(&mut self) -> Duration {
        assert!(self.search.round.tried.is_empty(), "the round is not over");
        if self.search.redial.at() <= self.now {
            return Duration::ZERO;
        }
        let ProbeStep::Wait(until) = self.poll() else { panic!("it did not wait") };
        until - std::mem::replace(&mut self.now, until)
    }
}

fn server(port: u16) -> Endpoint {
    Endpoint::parse(&port.to_string()).unwrap()
}

fn active(term: u64) -> Result<ProbeResult> {
    Ok(ProbeResult::Active(Binding::Extended { term: Term(term) }))
}

fn standby(leader: u16) -> Result<ProbeResult> {
    Ok(ProbeResult::Standby(Some(server(leader))))
}

fn down() -> Result<ProbeResult> {
    Err(ErrorKind::Unreachable.into())
}

#[test]
fn a_first_search_gives_a_closed_port_a_second_and_a_standby_the_timeout() {
    for (kind, patience) in [
        (ErrorKind::Unreachable, STARTUP_GRACE),
        (ErrorKind::Standby, DEFAULT_TIMEOUT),
        (ErrorKind::Denied, Duration::ZERO),
    ] {
        let mut script = SearchScript::new(1);
        while script.probe(1, Err(kind.into())) == ProbeVerdict::Discard {
            script.pause();
        }
        assert_eq!((script.now, script.search.failure().unwrap().kind()), (Time::ZERO + patience, kind));
    }
}

#[test]
fn a_bad_entry_decides_neither_how_long_a_first_search_lasts_nor_how_it_ends() {
    for (bad, good, patience) in [
        (ErrorKind::Invalid, ErrorKind::Unreachable, STARTUP_GRACE),
        (ErrorKind::BadReply, ErrorKind::Unreachable, STARTUP_GRACE),
        (ErrorKind::Denied, ErrorKind::Standby, DEFAULT_TIMEOUT),
        (ErrorKind::Unreachable, ErrorKind::Denied, STARTUP_GRACE),
    ] {
        for kinds in [[bad, good], [good, bad]] {
            let mut script = SearchScript::new(2);
            let error = loop {
                script.probe(1, Err(kinds[0].into()));
                if let ProbeVerdict::GiveUp(error) = script.probe(2, Err(kinds[1].into())) {
                    break error;
                }
                script.pause();
            };
            assert_eq!((script.now, error.kind()), (Time::ZERO + patience, good), "{kinds:?}");
        }
    }
}

#[test]
fn a_slow_lookup_gets_the_whole_timeout() {
    let mut script = SearchScript::new(1);
    while script.probe(1, Ok(ProbeResult::Unresolved(ErrorKind::Unreachable.into()))) == ProbeVerdict::Discard
    {
        script.pause();
    }
    assert_eq!(script.now, Time::ZERO + DEFAULT_TIMEOUT);
}

#[test]
fn silent_servers_share_the_timeout_of_a_first_search() {
    let mut script = SearchScript::new(4);
    script.search.timeout = Some(1000 * MS);
    for port in 1..=4 {
        assert_eq!(script.poll(), ProbeStep::Probe { server: server(port), timeout: 250 * MS });
        script.now = script.now + 250 * MS;
        let verdict = script.search.probed(script.now, &mut script.session, Err(ErrorKind::Timeout.into()));
        assert_eq!(matches!(verdict, ProbeVerdict::GiveUp(_)), port == 4);
    }
}

#[test]
fn a_standbys_leader_is_asked_next_and_nobody_twice_in_a_round() {
    let mut script = SearchScript::new(3);
    script.probe(1, standby(3));
    script.probe(3, standby(1));
    script.probe(2, down());
    script.pause();
    assert_eq!(script.search.failure().unwrap().kind(), ErrorKind::Standby);
}

#[test]
fn standbys_that_name_ever_new_leaders_do_not_make_a_round_endless() {
    let mut script = SearchScript::new(1);
    script.probe(1, standby(2));
    script.probe(2, standby(3));
    script.pause();
}

#[test]
fn the_silent_server_is_asked_last_even_if_a_standby_names_it() {
    let mut script = SearchScript::stalled(3);
    script.probe(2, standby(1));
    script.probe(3, down());
    assert_eq!(script.probe(1, active(1)), ProbeVerdict::Redial);
    script.pause();
    assert_eq!(script.probe(2, active(2)), ProbeVerdict::Connect);
    assert_eq!(script.poll(), ProbeStep::Wait(Time::NEVER));
}

#[test]
fn a_later_search_backs_off_to_a_limit_and_outlasts_any_failure() {
    let mut script = SearchScript::stalled(1);
    let mut pauses = Vec::new();
    for kind in [ErrorKind::System, ErrorKind::Unreachable, ErrorKind::Internal].repeat(40) {
        assert_eq!(script.probe(1, Err(kind.into())), ProbeVerdict::Discard);
        pauses.push(script.pause());
    }
    assert!(pauses[0].is_zero() && pauses[1] <= PACE.first_pause && pauses[..4].is_sorted(), "{pauses:?}");
    let (least, most) = (pauses[4..].iter().min().unwrap(), pauses[4..].iter().max().unwrap());
    assert!(
        (200 * MS..220 * MS).contains(least) && (280 * MS..=PACE.longest_pause).contains(most),
        "{pauses:?}"
    );
    assert_eq!(script.probe(1, active(2)), ProbeVerdict::Connect);
    assert!(script.search.failure().is_none());
}

#[test]
fn a_server_that_has_yet_to_attach_its_locks_is_not_taken_for_a_classic_one() {
    let classic = ProbeResult::Active(Binding::Classic { clt: 1, stat_procedure: 0 });
    assert_eq!(SearchScript::stalled(1).probe(1, Ok(classic)), ProbeVerdict::Discard);
}
