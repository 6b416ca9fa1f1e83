//! The in-process subnet administrator answers as OpenSM does.
#![allow(unsafe_code)]

use ipoib::soft::{Fabric, PartitionConfig, PortConfig, SaState};
use ipoib_netstack::adapter::{Adapter, Event};
use ipoib_netstack::internal::harness::QKEY;
use ipoib_netstack::internal::wire::mad::{MemberRecord, Method, PathRecord, Record, mask};
use ipoib_netstack::{Gid, Lid, Mtu, PKey, Qpn, Rate};

use crate::adapter::{LocalHarness, harness};

const BROADCAST: Gid = Gid::broadcast(PKey::DEFAULT);

fn group(last: u8) -> Gid {
    Gid::for_ip_group([239, 0, 0, last].into(), PKey::DEFAULT)
}

fn port(fabric: &Fabric) -> LocalHarness {
    harness(fabric.add_port(PortConfig::default())).0
}

fn port_with_key(fabric: &Fabric, key: u16) -> LocalHarness {
    harness(fabric.add_port(PortConfig { pkeys: vec![PKey::new(key)], ..PortConfig::default() })).0
}

/// The record, or the status.
fn ask(
    harness: &mut LocalHarness,
    method: Method,
    mask: u64,
    gid: Gid,
    join_state: u8,
) -> Result<MemberRecord, u16> {
    let pkey = PKey::new(u16::from_be_bytes([gid.octets()[4], gid.octets()[5]]));
    let (port_gid, mtu) = (harness.port.gid, Some(Mtu::BYTES_2048));
    let mut record =
        MemberRecord { port_gid, pkey, qkey: QKEY, mtu, join_state, ..Default::default() };
    (record.path.route.gid, record.path.rate) = (gid, Rate::from_code(3));
    let answer = harness.ask(method, mask, Record::Member(record)).unwrap();
    match (answer.status.0, answer.record) {
        (0, Record::Member(record)) => Ok(record),
        (status, _) => Err(status),
    }
}

fn join(harness: &mut LocalHarness, gid: Gid, join_state: u8) -> Result<MemberRecord, u16> {
    let is_broadcast = gid.octets()[12..] == [0xff; 4];
    ask(
        harness,
        Method::Set,
        if is_broadcast { mask::JOIN } else { mask::JOIN_OR_CREATE },
        gid,
        join_state,
    )
}

fn path(harness: &mut LocalHarness, to: Gid, pkey: u16) -> Result<Lid, u16> {
    let mut query =
        PathRecord { source_gid: harness.port.gid, pkey: PKey::new(pkey), ..Default::default() };
    query.path.route.gid = to;
    let answer = harness.ask(Method::Get, mask::PATH, Record::Path(query)).unwrap();
    match (answer.status.0, answer.record) {
        (0, Record::Path(record)) => Ok(record.path.lid),
        (status, _) => Err(status),
    }
}

fn events(harness: &mut LocalHarness) -> Vec<Event> {
    // SAFETY: the adapter stays.
    std::iter::from_fn(|| unsafe { harness.adapter_mut() }.poll_event()).collect()
}

#[test]
fn the_default_broadcast_group_has_opensms_parameters() {
    let record = join(&mut port(&Fabric::new(1)), BROADCAST, 1).unwrap();
    assert_eq!((record.qkey.get(), record.mtu), (0x0b1b, Some(Mtu::BYTES_2048)));
    assert_eq!((record.path.lid.get(), record.path.rate.megabits()), (0xc000, Some(10_000)));
}

#[test]
fn a_broadcast_join_needs_the_group_the_key_the_mtu_and_the_rate() {
    let fabric = Fabric::new(1);
    let (pkey, mut member) = (PKey::new(0x8123), port_with_key(&fabric, 0x0123));
    let gid = Gid::broadcast(pkey);
    assert_eq!(join(&mut member, gid, 1), Err(0x0600));
    assert_eq!(ask(&mut member, Method::Get, mask::GROUP_BY_MGID, gid, 0), Err(0x0300));
    fabric.add_partition(PartitionConfig::new(pkey));
    assert!(join(&mut member, gid, 1).is_ok());
    assert_eq!(join(&mut port(&fabric), gid, 1), Err(0x0200));

    let small = PortConfig { mtu: Mtu::from_code(3).unwrap(), ..PortConfig::default() };
    let slow = PortConfig { rate: Rate::from_megabits(5_000).unwrap(), ..PortConfig::default() };
    for config in [small, slow] {
        let (mut port, _) = harness(fabric.add_port(config));
        assert_eq!(join(&mut port, BROADCAST, 1), Err(0x0200));
        assert!(ask(&mut port, Method::Get, mask::GROUP_BY_MGID, BROADCAST, 0).is_ok());
    }
}

#[test]
fn a_group_lives_while_it_has_a_full_member() {
    let fabric = Fabric::new(1);
    let (mut listener, mut sender) = (port(&fabric), port(&fabric));
    assert_eq!(join(&mut sender, group(1), 4), Err(0x0200));
    join(&mut listener, group(1), 1).unwrap();
    assert_eq!(join(&mut sender, group(1), 4).unwrap().join_state, 4);
    assert_eq!(ask(&mut sender, Method::Delete, mask::LEAVE, group(1), 1), Err(0x0200));
    ask(&mut listener, Method::Delete, mask::LEAVE, group(1), 1).unwrap();
    assert_eq!(fabric.group(group(1)), None);
}

#[test]
fn a_ports_users_share_one_record_so_one_leave_cuts_off_both() {
    let fabric = Fabric::new(1);
    let (mut sender, mut first) = (port(&fabric), port(&fabric));
    let (mut second, _) = harness(fabric.add_adapter(first.adapter().id()));
    let group = join(&mut first, BROADCAST, 1).unwrap().path;
    assert_eq!(join(&mut second, BROADCAST, 4).unwrap().join_state, 5);
    let queue = first.open_queue(0, 0).unwrap();
    assert_ne!(queue, second.open_queue(0, 0).unwrap());
    first.attach(queue, &group).unwrap();
    first.fill_receives().unwrap();
    let from = sender.open_queue(0, 0).unwrap();
    let route = sender.route(from, &group, Qpn::MULTICAST).unwrap();

    sender.send_and_wait(&route, b"heard").unwrap();
    first.expect(b"heard").unwrap();
    ask(&mut second, Method::Delete, mask::LEAVE, BROADCAST, 1).unwrap();
    sender.send_and_wait(&route, b"unheard").unwrap();
    assert_eq!(first.poll().unwrap(), 0);
}

#[test]
fn mlids_run_out_unless_groups_share_one() {
    let fabric = Fabric::new(1);
    let mut port = port(&fabric);
    fabric.set_mlid_limit(Some(1));
    assert_eq!(join(&mut port, group(1), 1), Err(0x0100));
    fabric.set_mlid_limit(Some(2));
    fabric.set_mlid_sharing(true);
    let [a, b] = [1, 2].map(|last| join(&mut port, group(last), 1).unwrap().path.lid);
    assert_eq!(a, b);
}

#[test]
fn paths_follow_lids_and_need_a_full_member() {
    let fabric = Fabric::new(1);
    let [mut limited, other, full] =
        [0x0123, 0x0123, 0x8123].map(|key| port_with_key(&fabric, key));
    assert_eq!(path(&mut limited, other.port.gid, 0x8123), Err(0x0300));
    assert_eq!(path(&mut limited, full.port.gid, 0x8123), Ok(full.port.lid));
    let lid = fabric.change_lid(full.adapter().id());
    assert_eq!(path(&mut limited, full.port.gid, 0x8123), Ok(lid));
    assert_eq!(events(&mut limited), []);
    fabric.set_cable(full.adapter().id(), false);
    assert_eq!(path(&mut limited, full.port.gid, 0x8123), Err(0x0300));
}

#[test]
fn the_subnet_manager_dies_restarts_and_moves() {
    let fabric = Fabric::new(1);
    let mut port = port(&fabric);
    let (id, before) = (port.adapter().id(), join(&mut port, BROADCAST, 1).unwrap());
    fabric.set_sa_state(SaState::Dead);
    assert_eq!(join(&mut port, BROADCAST, 1), Err(0x000c));

    fabric.restart_sm();
    assert_eq!((events(&mut port), fabric.memberships(id)), (vec![Event::Reregister], vec![]));
    assert_ne!(join(&mut port, BROADCAST, 1).unwrap().path.lid, before.path.lid);

    fabric.move_sm();
    fabric.take_sa_requests();
    assert!(port.ask(Method::Get, mask::GROUP_BY_MGID, Record::Member(before)).is_err());
    assert_eq!(fabric.take_sa_requests()[0].status, None);
    port.port = fabric.port_info(id);
    assert!(join(&mut port, BROADCAST, 1).is_ok());
}

#[test]
fn a_replug_asks_for_reregistration_before_the_port_is_active() {
    let fabric = Fabric::new(1);
    let mut port = port(&fabric);
    let id = port.adapter().id();
    fabric.set_cable(id, false);
    fabric.set_cable(id, true);
    fabric.remove_adapter(id);
    assert_eq!(
        events(&mut port),
        [Event::PortDown, Event::Reregister, Event::PortChanged, Event::Gone]
    );
}
