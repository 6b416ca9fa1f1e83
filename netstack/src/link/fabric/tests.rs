//! The fabric on a bare transport, with each test as the subnet administrator.

use smoltcp::time::Duration;

use super::{Datagram, Fabric, Joined, PeerId};
use crate::adapter::Path;
use crate::link::ids::PartitionId;
use crate::link::transport::Context;
use crate::link::transport::tests::{Loopback, first_station};
use crate::wire::mad::{Mad, Method, Record, Status};
use crate::{Config, DownReason, DropReason, Gid, Guid, Lid, LinkAddress, LinkState, MacAddress};
use crate::{Mtu, PKey, QKey, Qpn};

const UNTAGGED: PartitionId = PartitionId::UNTAGGED;
const PEER_QPN: Qpn = Qpn::new(0x48);

struct Bench {
    fabric: Fabric,
    cx: Context<Loopback>,
}

impl Bench {
    fn joining() -> Self {
        let mut cx = Context::for_test();
        let mac = MacAddress::new([2, 0, 0, 0, 0, 1]);
        let mut fabric = Fabric::new(&Config::smallest(), mac, &[first_station()], 1, cx.now);
        fabric.bind_all(&mut cx).unwrap();
        Self { fabric, cx }
    }

    fn up() -> Self {
        let mut bench = Self::joining();
        while !bench.requests().is_empty() {
            bench.answer(Status::OK, 0xc000);
        }
        bench
    }

    fn requests(&mut self) -> Vec<Mad> {
        self.fabric.send_requests(&mut self.cx);
        self.cx.adapter().mads.iter().map(|bytes| Mad::parse(bytes).unwrap()).collect()
    }

    /// Answers the oldest request.
    fn answer(&mut self, status: Status, lid: u16) -> Option<Joined> {
        let mut mad = Mad { method: Method::GetResponse, status, ..self.requests()[0] };
        self.cx.adapter().mads.pop_front();
        match &mut mad.record {
            Record::Path(record) => record.path = Path { lid: Lid::new(lid), ..record.path },
            Record::Member(record) => {
                record.path.lid = Lid::new(lid);
                (record.qkey, record.mtu) = (QKey::new(0x0b1b), Some(Mtu::BYTES_2048));
            }
        }
        let joined = self.fabric.accept_answer(&mut self.cx, &mad.emit());
        let (queues, handles) = self.fabric.audit().unwrap();
        self.cx.transport.audit(queues, handles).unwrap();
        joined
    }

    fn wait(&mut self, seconds: u64) {
        self.cx.now += Duration::from_secs(seconds);
        self.fabric.expire(&mut self.cx);
        self.fabric.run_group_timers(&mut self.cx);
    }

    fn peer(&mut self) -> PeerId {
        let address = LinkAddress::new(PEER_QPN, Gid::link_local(Guid::new(0x22)));
        self.fabric.learn_peer(&mut self.cx, UNTAGGED, address, |_| false).unwrap()
    }

    fn send(&mut self, peer: PeerId) -> Result<(), DropReason> {
        let slot = self.cx.transport.send_pool_mut().take().unwrap();
        let (queue, to) =
            (self.fabric.queue(first_station()).unwrap(), self.fabric.peer_recipient(peer));
        self.fabric.send(&mut self.cx, Datagram { slot, bytes: 0..60, queue, to })
    }

    fn sent(&mut self) -> Vec<(Lid, Qpn)> {
        self.cx.exchange();
        core::mem::take(&mut self.cx.adapter().sent)
    }
}

#[test]
fn the_broadcast_join_comes_first_and_brings_carrier_and_a_queue_pair() {
    let mut bench = Bench::joining();
    let [Mad { record: Record::Member(asked), .. }] = bench.requests()[..] else { panic!() };
    // The MGID of RFC 4391 §4, for the default partition.
    assert_eq!(asked.path.route.gid.to_string(), "ff12:401b:ffff::ffff:ffff");
    assert_eq!(bench.fabric.partition_for(None), Err(DropReason::LinkDown));

    let news = Joined { partition: UNTAGGED, came_up: true, has_new_queue: true };
    assert_eq!(bench.answer(Status::OK, 0xc000), Some(news));
    assert_eq!(bench.cx.adapter().attached, [asked.path.route.gid]);
    assert_eq!(bench.fabric.partition(UNTAGGED).mtu, 2044);
    assert_eq!(bench.requests().len(), 2, "all hosts, for IPv4 and IPv6");
}

#[test]
fn an_invalid_join_is_explained_by_a_look_at_the_group() {
    let mut bench = Bench::joining();
    bench.answer(Status::INVALID, 0);
    assert_eq!(bench.requests()[0].method, Method::Get);
    bench.answer(Status::NO_RECORDS, 0);
    assert_eq!(*bench.fabric.state(), LinkState::Down(DownReason::GroupMissing(PKey::DEFAULT)));
    assert!(bench.requests().is_empty());
    bench.wait(1);
    assert_eq!(bench.requests()[0].method, Method::Set);
}

#[test]
fn carrier_survives_three_refused_renewals_but_not_a_fourth() {
    let mut bench = Bench::up();
    for _ in 0..4 {
        assert!(bench.fabric.state().is_up());
        bench.wait(40);
        bench.answer(Status::NO_RESOURCES, 0);
    }
    assert!(matches!(bench.fabric.state(), LinkState::Down(DownReason::JoinRefused { .. })));
    assert_eq!((bench.cx.counters.carrier_losses, bench.cx.adapter().attached.len()), (1, 0));
}

#[test]
fn packets_are_parked_for_one_path_request_and_leave_with_its_answer() {
    let mut bench = Bench::up();
    let peer = bench.peer();
    assert_eq!([bench.send(peer), bench.send(peer)], [Ok(()); 2]);
    assert_eq!((bench.requests().len(), bench.sent().len()), (1, 0));
    bench.answer(Status::OK, 5);
    assert_eq!(bench.sent(), [(Lid::new(5), PEER_QPN); 2]);
}

#[test]
fn a_refused_path_drops_what_waited_and_what_follows() {
    let mut bench = Bench::up();
    let peer = bench.peer();
    bench.send(peer).unwrap();
    bench.answer(Status::NO_RECORDS, 0);
    assert_eq!(bench.cx.counters.dropped(DropReason::NoPath), 1);
    assert_eq!(bench.send(peer), Err(DropReason::NoPath));
}

#[test]
fn a_peer_that_speaks_from_another_lid_loses_its_shortcut_and_is_followed() {
    let mut bench = Bench::up();
    let peer = bench.peer();
    bench.send(peer).unwrap();
    bench.answer(Status::OK, 5);
    bench.send(peer).unwrap();
    assert!(bench.fabric.cached_recipient(&bench.cx, peer).is_some());
    bench.sent();

    bench.fabric.saw_claim(&mut bench.cx, peer, 0, Some(Lid::new(6)));
    assert!(bench.fabric.cached_recipient(&bench.cx, peer).is_none());
    bench.send(peer).unwrap();
    assert_eq!((bench.sent(), bench.requests().len()), (vec![(Lid::new(6), PEER_QPN)], 1));
}

#[test]
fn a_group_is_attached_while_it_has_listeners() {
    let mut bench = Bench::up();
    let until = bench.cx.now + Duration::from_secs(5);
    bench.fabric.listen(&mut bench.cx, (UNTAGGED, [239, 1, 2, 3].into()), until, 0).unwrap();
    bench.answer(Status::OK, 0xc001);
    assert_eq!(bench.cx.adapter().attached[3].to_string(), "ff12:401b:ffff::f01:203");
    bench.wait(5);
    assert_eq!(bench.cx.adapter().attached.len(), 3);
}
