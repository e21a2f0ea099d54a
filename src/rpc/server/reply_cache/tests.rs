use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;

use super::clients::STEPS_PER_SLICE;
use super::record::CallRecord;
use super::*;
use crate::limits::*;
use crate::rpc::protocol::wire::{Header, Xid};

const FORGOTTEN: i32 = ErrorKind::Forgotten as i32;

#[derive(Default)]
struct Sent(Vec<(u64, ReplyHeader, Vec<u8>)>);

impl Transmit for Sent {
    fn transmit(&mut self, connection: ConnectionId, header: ReplyHeader, body: &[u8]) {
        self.0.push((connection.serial, header, body.into()));
    }
}

#[derive(Clone, Copy)]
struct Client {
    clt_nonce: u32,
    srv_nonce: u32,
    connection: u64,
}

struct Bench {
    reply_cache: ReplyCache,
    links: BTreeMap<u64, CacheLink>,
    now: Time,
    sent: Sent,
}

fn link(serial: u64, peer: Peer) -> CacheLink {
    CacheLink::new(ConnectionId { serial, slot: 0 }, peer.into())
}

impl Bench {
    fn new(max_clients: usize) -> Self {
        Self {
            reply_cache: ReplyCache::new(1 << 20, max_clients),
            links: BTreeMap::new(),
            now: Time::ZERO,
            sent: Sent::default(),
        }
    }

    fn receive(
        &mut self,
        client: Client,
        procedure: u32,
        xid: u32,
        xid_rep: u32,
        body: &[u8],
    ) -> Option<CallId> {
        let Client { clt_nonce, srv_nonce, connection } = client;
        self.sent.0.clear();
        self.now = self.now + Duration::from_micros(1);
        let request = RequestHeader::from_words([xid, procedure, clt_nonce, srv_nonce, xid_rep]);
        let link = self.links.entry(connection).or_insert_with(|| link(connection, Peer::default()));
        self.reply_cache.receive(self.now, link, request, body, &mut self.sent)
    }

    fn disconnect(&mut self, connection: u64) {
        if let Some(link) = self.links.remove(&connection) {
            self.reply_cache.disconnected(self.now, link);
        }
    }

    fn caller(&self, client: Client) -> Caller {
        self.reply_cache.clients.with_nonce(Nonce(client.clt_nonce)).unwrap().caller
    }

    /// `None` if the bind is refused. The connection has the nonce's number.
    fn bind(&mut self, clt_nonce: u32, extended: bool) -> Option<Client> {
        let mut client = Client { clt_nonce, srv_nonce: 0, connection: clt_nonce.into() };
        self.receive(client, wire::BIND, 1, 0, &if extended { bind::OFFER } else { 0 }.to_be_bytes());
        let mut result = Reader::new(&self.sent.0.last().unwrap().2);
        client.srv_nonce = result.read().ok()?;
        client.clt_nonce = result.read().map_or(clt_nonce, |extension: Extension| extension.clt_nonce.0);
        Some(client)
    }

    /// On lane 0, where both kinds of client send the same bytes.
    fn call(&mut self, client: Client, xid: u32) -> Option<CallId> {
        self.receive(client, 9, xid, xid - 1, &[])
    }

    fn reply(&mut self, call: CallId, body: Vec<u8>) {
        self.reply_cache.reply(self.now, call, 0, body.into(), &mut self.sent);
    }

    /// The status with which a repeated request is answered.
    fn repeat(&mut self, client: Client, xid: u32) -> i32 {
        assert_eq!(self.call(client, xid), None);
        self.sent.0[0].1.status
    }

    fn sweep_after(&mut self, span: Duration) -> bool {
        self.now = self.now + span;
        while self.reply_cache.sweep(self.now) <= self.now {}
        self.reply_cache.sweep(self.now) != Time::NEVER
    }

    fn call_on(&mut self, client: Client, lane: u32, xid: u32) -> Option<CallId> {
        self.receive(client, 9, xid, Lane(lane).as_xid_rep(Xid(xid)).0, &[])
    }

    fn entries(&self) -> impl Iterator<Item = &CallRecord> {
        self.reply_cache
            .clients
            .slots()
            .iter()
            .flat_map(|(_, client)| client.calls.iter())
            .map(|(_, call)| call)
    }

    fn client_count(&self) -> usize {
        self.reply_cache.clients.totals().0
    }

    fn saved_bytes(&self) -> usize {
        self.reply_cache.clients.totals().2
    }

    fn notices(&mut self) -> Vec<Notice> {
        std::iter::from_fn(|| self.reply_cache.next_notice()).collect()
    }
}

#[test]
fn clients_that_chose_the_same_nonce_are_given_different_ones() {
    let mut bench = Bench::new(9);
    let twins = [(); 2].map(|()| bench.bind(7, true).unwrap());
    assert!(twins.iter().all(|&twin| bench.call(twin, 2).is_some()));
}

#[test]
fn a_unix_user_is_kept_from_anothers_client_only_once_identities_are_checked() {
    let mut bench = Bench::new(9);
    for (connection, user) in [(7, "uid:0"), (8, "uid:1"), (9, "uid:2"), (10, "uid:0")] {
        bench.links.insert(connection, link(connection, Peer { user: Some(user.into()), ..Peer::default() }));
    }
    let client = bench.bind(7, true).unwrap();
    assert!(bench.call(Client { connection: 8, ..client }, 2).is_some());
    bench.reply_cache.keep_users_apart();
    assert_eq!(bench.repeat(Client { connection: 9, ..client }, 3), ErrorKind::Denied.code());
    assert!(bench.call(Client { connection: 10, ..client }, 3).is_some());
}

#[test]
fn a_connected_client_that_is_forgotten_hears_so_for_its_running_calls() {
    for extended in [false, true] {
        let mut bench = Bench::new(1);
        let client = bench.bind(7, extended).unwrap();
        bench.call(client, 2).unwrap();
        bench.bind(8, extended);
        let told: Vec<_> =
            bench.sent.0.iter().map(|(to, header, _)| (*to, header.xid.0, header.status)).collect();
        assert_eq!(told, [(7, 2, FORGOTTEN), (8, 1, 0)]);
    }
}

#[test]
fn a_classic_client_may_idle_for_days_and_loses_only_its_replies() {
    let mut bench = Bench::new(9);
    let client = bench.bind(7, false).unwrap();
    let call = bench.call(client, 2).unwrap();
    bench.reply(call, vec![0; 1000]);
    assert!(bench.sweep_after(MAX_RETRY_AGE / 2));
    assert_eq!(bench.repeat(client, 2), 0);
    assert!(!bench.sweep_after(Duration::from_secs(500_000)));
    assert_eq!((bench.saved_bytes(), bench.repeat(client, 2)), (0, FORGOTTEN));
    assert!(bench.call(client, 3).is_some());
}

#[test]
fn a_saved_reply_outlasts_a_million_calls_of_others() {
    let mut bench = Bench::new(9);
    let [patient, busy] = [7, 8].map(|nonce| bench.bind(nonce, true).unwrap());
    for (client, xid) in [(patient, 2)].into_iter().chain((2..1_000_002).map(|xid| (busy, xid))) {
        let call = bench.call(client, xid).unwrap();
        bench.reply(call, Vec::new());
    }
    assert_eq!([bench.repeat(patient, 2), bench.repeat(busy, 2)], [0, FORGOTTEN]);
    assert_eq!(bench.entries().count(), 2);
}

#[test]
fn saved_replies_stay_within_their_limits() {
    let mut bench = Bench::new(99);
    for nonce in 1..20 {
        let client = bench.bind(nonce, false).unwrap();
        let call = bench.call(client, 2).unwrap();
        bench.reply(call, vec![0; 5 << 20]);
        assert!((5 << 20..=MAX_SAVED_BYTES).contains(&bench.saved_bytes()));
    }
    bench.sweep_after(FRESH_REPLY_AGE);
    assert!((5 << 20..=MAX_STALE_SAVED_BYTES).contains(&bench.saved_bytes()));
}

#[test]
fn fresh_bulk_data_does_not_push_out_an_older_small_reply() {
    let mut bench = Bench::new(99);
    let [patient, bulky] = [7, 8].map(|nonce| bench.bind(nonce, false).unwrap());
    let call = bench.call(patient, 2).unwrap();
    bench.reply(call, vec![1]);
    bench.sweep_after(FRESH_REPLY_AGE * 2);
    for xid in 2..9 {
        let call = bench.receive(bulky, 9, xid, 1, &[]).unwrap();
        bench.reply(call, vec![0; 8 << 20]);
    }
    bench.sweep_after(Duration::ZERO);
    assert_eq!(bench.repeat(patient, 2), 0);
}

#[test]
fn an_evicted_client_is_refused_even_after_a_copy_of_its_bind() {
    for extended in [false, true] {
        let mut bench = Bench::new(2);
        let client = bench.bind(7, extended).unwrap();
        let caller = bench.call(client, 2).unwrap().caller;
        bench.disconnect(client.connection);
        let others = [8, 9].map(|nonce| bench.bind(nonce, extended).unwrap());
        assert!(bench.notices().contains(&Notice::Gone(caller)));
        assert_eq!(bench.repeat(client, 2), FORGOTTEN);
        assert!(others.iter().all(|&other| bench.call(other, 2).is_some()));
        bench.bind(7, extended).unwrap();
        assert_eq!(bench.repeat(client, 2), FORGOTTEN);
    }
}

#[test]
fn a_service_hears_of_the_calls_a_client_gave_up_before_its_return() {
    let mut bench = Bench::new(9);
    let client = bench.bind(7, false).unwrap();
    let waiting = bench.call(client, 2).unwrap();
    let anonymous = bench.call(Client { clt_nonce: 0, ..client }, 2).unwrap();
    bench.notices();
    bench.disconnect(7);
    assert_eq!(bench.notices(), [Notice::Absent(waiting.caller), Notice::Gone(anonymous.caller)]);
    bench.call(Client { connection: 8, ..client }, 3).unwrap();
    assert_eq!(bench.notices(), [Notice::GaveUp(waiting, None), Notice::Present(waiting.caller)]);
}

#[test]
fn lanes_without_a_call_count_towards_a_slice_of_a_refusal() {
    let mut bench = Bench::new(9);
    for nonce in 1..=4 {
        let client = bench.bind(nonce, true).unwrap();
        let call = bench.call_on(client, MAX_CALLS_PER_CLIENT as u32 - 1, 2).unwrap();
        bench.reply_cache.issue_ticket(call);
    }
    let mut refusal = bench.reply_cache.begin_refusal(ErrorKind::Standby.into());
    bench.sent.0.clear();
    for refused in 1..=4 {
        bench.reply_cache.refuse_some(bench.now, &mut refusal, &mut bench.sent);
        assert_eq!(bench.sent.0.len(), refused);
    }
}

#[test]
fn a_refusal_answers_in_slices_the_calls_that_the_service_had_and_no_others() {
    let mut bench = Bench::new(9);
    let (extended, classic) = (bench.bind(7, true).unwrap(), bench.bind(8, false).unwrap());
    let anonymous = Client { clt_nonce: 0, ..classic };
    let mut waiting = Vec::from_iter((0..2_000).map(|lane| bench.call_on(extended, lane, 2).unwrap()));
    waiting.extend([classic, anonymous, anonymous].map(|client| bench.call(client, 2).unwrap()));
    for &call in &waiting {
        bench.reply_cache.issue_ticket(call);
    }
    let handled = bench.call_on(extended, 2_000, 2).unwrap();
    let mut refusal = bench.reply_cache.begin_refusal(ErrorKind::Standby.into());
    let later = bench.call_on(extended, 2_001, 2).unwrap();
    let ticket = bench.reply_cache.issue_ticket(later);

    let mut slices = 1;
    while bench.reply_cache.refuse_some(bench.now, &mut refusal, &mut bench.sent) {
        slices += 1;
    }
    assert_eq!((bench.sent.0.len(), slices), (waiting.len(), 4));
    assert!(bench.sent.0.iter().all(|(_, header, _)| header.status == ErrorKind::Standby.code()));
    bench.notices();
    for lane in [2_000, 2_001] {
        bench.call_on(extended, lane, 3);
    }
    assert_eq!(bench.notices(), [Notice::GaveUp(handled, None), Notice::GaveUp(later, Some(ticket))]);
}

#[test]
fn a_late_frame_on_an_old_connection_does_not_draw_the_reply() {
    let mut bench = Bench::new(9);
    let old = bench.bind(7, true).unwrap();
    let call = bench.call(Client { connection: 8, ..old }, 2).unwrap();
    assert_eq!(bench.call(old, 2), None);
    bench.reply(call, vec![1]);
    assert_eq!(bench.sent.0, [(8, ReplyHeader { xid: Xid(2), lane: Lane::FIRST, status: 0 }, vec![1])]);
}

#[test]
fn a_newer_client_is_served_in_our_version() {
    let mut bench = Bench::new(9);
    let client = Client { clt_nonce: 7, srv_nonce: 0, connection: 7 };
    bench.receive(client, wire::BIND, 1, 0, &(bind::OFFER + 1).to_be_bytes());
    let (_, extension): (Nonce, Extension) = Reader::new(&bench.sent.0[0].2).read_last().unwrap();
    assert_eq!(extension.version, bind::HIGHEST);
}

#[test]
fn departed_clients_are_forgotten_in_slices_and_their_calls_never_run_again() {
    for extended in [false, true] {
        let mut bench = Bench::new(MAX_CLIENTS);
        let mut clients = Vec::new();
        for nonce in 1..=3 * MAX_DEPARTED_CLIENTS as u32 {
            let client = bench.bind(nonce, extended).unwrap();
            let call = bench.call(client, 2).unwrap();
            bench.reply(call, Vec::new());
            bench.disconnect(client.connection);
            clients.push(client);
        }
        bench.sweep_after(MAX_RETRY_AGE / 2);
        assert_eq!(bench.client_count(), clients.len());
        bench.now = bench.now + MAX_RETRY_AGE;
        let (mut before, mut slices) = (bench.client_count(), 0);
        while bench.reply_cache.sweep(bench.now) <= bench.now {
            assert!(before - bench.client_count() <= STEPS_PER_SLICE);
            (before, slices) = (bench.client_count(), slices + 1);
        }
        assert!(slices * STEPS_PER_SLICE <= 4 * clients.len());
        assert_eq!((bench.client_count(), bench.entries().count()), (MAX_DEPARTED_CLIENTS, 0));
        // One that was only cut off carries on, however long that lasted.
        assert!(bench.call(*clients.last().unwrap(), 3).is_some());
        assert!(clients.iter().all(|&client| bench.repeat(client, 2) == FORGOTTEN));
    }
}

#[test]
fn the_calls_of_a_client_that_stays_away_are_given_up_in_slices() {
    let mut bench = Bench::new(9);
    let [absent, present] = [7, 8].map(|nonce| bench.bind(nonce, true).unwrap());
    bench.call(present, 2).unwrap();
    let calls =
        Vec::from_iter((0..5_000).map(|lane| Notice::GaveUp(bench.call_on(absent, lane, 2).unwrap(), None)));
    bench.disconnect(absent.connection);
    bench.notices();
    let (mut given_up, mut due) = (Vec::new(), bench.reply_cache.sweep(bench.now));
    assert_eq!(due, bench.now + MAX_RETRY_AGE);
    while due != Time::NEVER {
        due = bench.reply_cache.sweep(due);
        let slice = bench.notices();
        assert!(slice.len() <= STEPS_PER_SLICE);
        given_up.extend(slice);
    }
    assert_eq!((given_up, bench.entries().count()), (calls, 1));
}

#[test]
fn a_full_table_forgets_one_client_for_each_new_one() {
    let mut bench = Bench::new(100);
    let clients = Vec::from_iter((1..=100).map(|nonce| bench.bind(nonce, true).unwrap()));
    bench.now = bench.now + Duration::from_secs(2);
    bench.call(clients[0], 2).unwrap();
    bench.notices();
    let idle = bench.caller(clients[1]);
    let new = bench.bind(101, true).unwrap();
    let new = bench.caller(new);
    assert_eq!(bench.notices(), [Notice::Gone(idle), Notice::Present(new)]);
}

#[test]
fn a_connection_that_keeps_binding_pushes_out_only_its_own_clients() {
    let mut bench = Bench::new(2 * MAX_CLIENTS_PER_CONNECTION);
    let bystander = bench.bind(7, true).unwrap();
    bench.disconnect(bystander.connection);
    for _ in 0..3 * MAX_CLIENTS_PER_CONNECTION {
        bench.bind(8, true).unwrap();
    }
    assert_eq!(bench.client_count(), MAX_CLIENTS_PER_CONNECTION + 1);
    assert!(bench.call(bystander, 2).is_some());
}

#[test]
fn too_many_lanes_cost_the_absent_and_then_the_widest_their_records() {
    let mut bench = Bench::new(99);
    let [bystander, absent] = [1, 2].map(|nonce| bench.bind(nonce, true).unwrap());
    for client in [bystander, absent] {
        bench.call_on(client, 1_000, 2).unwrap();
    }
    bench.disconnect(absent.connection);
    let (last_lane, mut refused) = (MAX_CALLS_PER_CLIENT as u32 - 1, 0);
    for nonce in 0..(MAX_LANES / MAX_CALLS_PER_CLIENT + 2) as u32 {
        let hog = bench.bind(nonce + 3, true).unwrap();
        bench.call_on(hog, last_lane, 2);
        refused += bench.sent.0.iter().filter(|(_, header, _)| header.status == FORGOTTEN).count();
        assert!(bench.reply_cache.clients.totals().1 <= MAX_LANES);
    }
    assert!(refused >= 2);
    assert_eq!(bench.repeat(absent, 2), FORGOTTEN);
    assert!(bench.call_on(bystander, 2_000, 2).is_some());
}

#[test]
fn a_bulky_reply_that_would_push_out_very_many_is_sent_and_not_saved() {
    let mut bench = Bench::new(9);
    let [many, bulky] = [7, 8].map(|nonce| bench.bind(nonce, true).unwrap());
    for lane in 0..MAX_CALLS_PER_CLIENT as u32 {
        let call = bench.call_on(many, lane, 2).unwrap();
        bench.reply(call, vec![0; 1 << 10]);
    }
    let before = bench.entries().count();
    let call = bench.call(bulky, 2).unwrap();
    bench.reply(call, vec![0; 8 << 20]);
    assert_eq!(bench.sent.0[0].2.len(), 8 << 20);
    assert_eq!((bench.entries().count(), bench.repeat(bulky, 2)), (before - STEPS_PER_SLICE, FORGOTTEN));
}

#[test]
fn a_reply_does_not_reach_the_client_that_has_its_callers_slot_and_nonce() {
    let mut bench = Bench::new(1);
    let calls = [7, 8, 7].map(|nonce| {
        let client = bench.bind(nonce, false).unwrap();
        bench.call(client, 2).unwrap()
    });
    assert_eq!(calls[0].caller.index(), calls[2].caller.index());
    bench.reply(calls[0], vec![1]);
    bench.reply(calls[2], vec![2]);
    assert_eq!(bench.sent.0, [(7, ReplyHeader { xid: Xid(2), lane: Lane::FIRST, status: 0 }, vec![2])]);
}

#[test]
fn a_call_is_wanted_until_its_caller_gives_up_in_any_way() {
    for way in 0..5 {
        let mut bench = Bench::new(9);
        let client = bench.bind(7, way < 4).unwrap();
        let call = bench.call(client, 2).unwrap();
        let wanted = bench.reply_cache.wanted(call);
        bench.disconnect(7);
        assert_eq!((bench.call(client, 2), wanted.strong_count()), (None, 1));
        match way {
            0 => _ = bench.receive(client, wire::FORGET, 2, 1, &[]),
            1 => _ = bench.receive(client, wire::GOODBYE, 1, 0, &[]),
            2 => {
                bench.disconnect(7);
                bench.sweep_after(MAX_RETRY_AGE);
            }
            _ => _ = bench.call(client, 3),
        }
        assert_eq!((wanted.strong_count(), bench.call(client, 2)), (0, None), "{way}");
    }
}

#[test]
fn a_cancel_that_overtakes_its_request_keeps_it_from_running() {
    let mut bench = Bench::new(9);
    let client = bench.bind(7, true).unwrap();
    bench.receive(client, wire::FORGET, 1, Lane(5).as_xid_rep(Xid(1)).0, &[]);
    assert_eq!(bench.call_on(client, 5, 1), None);
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    /// A handful of nonces bind again and again, into a table too small for them.
    #[test]
    fn eviction_never_reopens_a_duplicate(
        steps in prop::collection::vec((0..16, any::<prop::sample::Index>(), 2..8u32, 1..4u32), 0..150),
    ) {
        let mut bench = Bench::new(3);
        let mut clients = vec![bench.bind(1, false).unwrap()];
        let (mut runs, mut running) = (BTreeMap::new(), Vec::new());
        for (step, (action, index, xid, lag)) in (0u8..).zip(steps) {
            let client = *index.get(&clients);
            match action {
                0..3 => clients.extend(bench.bind(xid, action == 0)),
                3 => bench.disconnect(client.connection),
                4 => _ = bench.sweep_after(MAX_RETRY_AGE / lag),
                5 if client.clt_nonce >> 31 == 1 => {
                    let procedure = if lag == 1 { wire::GOODBYE } else { wire::FORGET };
                    prop_assert_eq!(bench.receive(client, procedure, xid, xid - 1, &[]), None);
                }
                5..9 if !running.is_empty() => {
                    let (call, run) = running.swap_remove(index.index(running.len()));
                    // Some are bulky, and so are listed.
                    bench.reply(call, vec![run; if lag == 1 { 20 } else { 1 }]);
                }
                _ => {
                    let lane = if client.clt_nonce >> 31 == 1 { lag - 1 } else { 0 };
                    let request = (client.clt_nonce, client.srv_nonce, lane, xid);
                    let xid_rep = if lane > 0 { xid.wrapping_sub(lag) } else { xid.saturating_sub(lag) };
                    if let Some(call) = bench.receive(client, 9, xid, xid_rep, &[]) {
                        prop_assert_eq!(runs.insert(request, step), None, "{:?} ran twice", request);
                        running.push((call, step));
                    }
                    for (_, header, body) in &bench.sent.0 {
                        prop_assert!(header.status == FORGOTTEN || body[0] == runs[&request]);
                    }
                }
            }
            let saved = bench.entries().map(|call| if let CallStage::Done(reply) = &call.stage { reply.cost() } else { 0 });
            prop_assert_eq!(bench.saved_bytes(), saved.sum::<usize>());
            prop_assert!(bench.client_count() <= 3);
        }
    }
}
