//! The checks. To show that a datagram was dropped, each sends another behind it.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::net::Ipv6Addr;

use smoltcp::time::Instant;

use super::harness::{Endpoints, Harness, MAX_INLINE, PATIENCE, QKEY, SLOTS, Stop};
use crate::adapter::{Adapter, LKey, Management, Path, PortState, WorkError};
use crate::wire::datagram::{GRH_LEN, Grh};
use crate::wire::mad::{MemberRecord, Method, PathRecord, Record, Status, join_state, mask};
use crate::{Config, ErrorKind, Gid, Guid, Lid, Link, LinkState, Mtu, PKey, QKey, Qpn};

type Outcome = Result<(), Stop>;
type Check<A> = fn(&mut Harness<'_, A>) -> Outcome;

pub(super) fn all<A: Adapter + Management>() -> [(&'static str, Check<A>); 15] {
    [
        ("the port is active, with addresses and a P_Key", port),
        ("datagrams of every size loop back intact", sizes),
        ("a GRH arrives when one is sent", global_route),
        ("a flood completes once each, in order", flood),
        ("a poll for one completion loses none", short_polls),
        ("a wrong Q_Key or QPN is dropped", misaddressed),
        ("queue pairs share the receive queue", two_queues),
        ("a queue pair can be closed and another opened", reopening),
        ("address handles are independent", addresses),
        ("there is room for a link's groups and paths", room),
        ("a failed send flushes its queue until a restart", send_error),
        ("a failed receive stops its queue until a restart", receive_error),
        ("an inline send arrives", inline),
        ("the subnet administrator gives paths", paths),
        ("multicast loops back while attached", multicast),
    ]
}

/// Bytes that differ with their position and with `salt`.
fn pattern(len: usize, salt: usize) -> Vec<u8> {
    (0..len).map(|at| (at ^ (at >> 8).wrapping_mul(31)).wrapping_add(salt * 7) as u8).collect()
}

fn port<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let port = harness.port;
    require!(port.state == PortState::Active, "the port is {}", port.state);
    require!(port.lid.is_unicast(), "the port's LID is {}", port.lid);
    require!(port.sm_lid.is_unicast(), "the subnet manager's LID is {}", port.sm_lid);
    let has_gid = !port.gid.is_multicast() && port.gid.guid() != Guid::default();
    require!(has_gid, "the port's GID is {}", port.gid);
    require!(port.pkey_count > 0 && harness.adapter.pkey(0)?.is_valid(), "P_Key 0 is empty");
    harness.adapter.pkey(port.pkey_count - 1)?;
    Ok(())
}

fn sizes<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let route = harness.loopback()?;
    let (queue, mtu) = (route.queue, harness.port.mtu.bytes().min(4096));
    require!(queue > Qpn::MANAGEMENT && queue != Qpn::MULTICAST, "a queue got number {queue}");
    for len in [1, 4, 61, 62, 63, 64, 255, mtu - 1, mtu] {
        harness.post_receives(1, GRH_LEN + len.next_multiple_of(4))?;
        let received = harness.round_trip(&route, &pattern(len, len))?.received;
        let names = (received.queue, received.source_qpn, received.source_lid);
        let is_right = names == (queue, queue, harness.port.lid);
        require!(is_right, "{queue} sent to itself, but {received:?}");
    }
    Ok(())
}

fn global_route<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let queue = harness.open_queue(0, 0)?;
    let mut path = harness.own_path();
    (path.is_global, path.route.hop_limit) = (true, 1);
    let route = harness.route(queue, &path, queue)?;
    round_trip_with_grh(harness, &route, &path, "the completion shows no GRH")
}

/// Sends along `path`, and checks the GRH that arrives. `missing` is the failure if none does.
fn round_trip_with_grh<A: Adapter + Management>(
    harness: &mut Harness<'_, A>,
    route: &Endpoints,
    path: &Path,
    missing: &str,
) -> Outcome {
    harness.fill_receives()?;
    let datagram = harness.round_trip(route, &pattern(100, 0))?;
    require!(datagram.received.has_grh, "{missing}");
    let grh = Grh::parse(&datagram.grh);
    let is_right = (grh.source, grh.route.gid) == (harness.port.gid, path.route.gid);
    require!(is_right, "the GRH is {grh:?}");
    Ok(())
}

/// Offers more than the send queue was asked to hold, but never more than can be received.
fn flood<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let route = harness.loopback()?;
    let payloads: Vec<_> = (0..8 * SLOTS).map(|index| pattern(8 + index % 200, index)).collect();
    let mut rest = &payloads[..];
    while !rest.is_empty() {
        harness.fill_receives()?;
        let taken = harness.post(&route, rest)?;
        require!(taken > 0, "an empty send queue took nothing");
        for payload in rest.split_off(..taken).unwrap_or_default() {
            let sent = harness.next_sent()?;
            require!(sent.is_ok(), "a good send ended as {sent:?}");
            harness.expect(payload)?;
        }
    }
    Ok(())
}

fn short_polls<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    harness.poll_len = 1;
    flood(harness)
}

fn misaddressed<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let route = harness.loopback()?;
    harness.fill_receives()?;
    let remote_qkey = QKey::new(QKEY.get() + 1);
    harness.send_and_wait(&Endpoints { remote_qkey, ..route }, b"wrong Q_Key")?;
    let remote_qpn = Qpn::new(route.queue.get() ^ 0x40_0000);
    harness.send_and_wait(&Endpoints { remote_qpn, ..route }, b"wrong QPN")?;
    harness.round_trip(&route, b"right").map(drop)
}

fn two_queues<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let route = harness.loopback()?;
    harness.fill_receives()?;
    let (first, second) = match harness.open_queue(0, 0) {
        Err(error) if error.kind() == ErrorKind::Exhausted => {
            return Err(Stop::Skipped("the adapter opens one queue pair at a time"));
        }
        second => (route.queue, second?),
    };
    require!(first != second, "two queues got number {first}");
    for (queue, remote_qpn) in [(first, second), (second, first)] {
        let received =
            harness.round_trip(&Endpoints { queue, remote_qpn, ..route }, b"across")?.received;
        let is_right = (received.source_qpn, received.queue) == (queue, remote_qpn);
        require!(is_right, "{queue} sent to {remote_qpn}, but {received:?}");
    }
    harness.close_queue(second);
    harness.round_trip(&route, b"the other queue still works").map(drop)
}

fn reopening<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    for round in 0..4 {
        let route = harness.loopback()?;
        // Closing may flush the posted receives, or may keep them.
        harness.poll()?;
        harness.arrived.retain(|arrived| !matches!(arrived, Err(WorkError::Flushed)));
        harness.fill_receives()?;
        harness.round_trip(&route, &pattern(32, round))?;
        if round < 3 {
            harness.close_queue(route.queue);
        }
    }
    Ok(())
}

fn addresses<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let kept = harness.loopback()?;
    for round in 0..2 * SLOTS {
        harness.fill_receives()?;
        let passing = harness.route(kept.queue, &harness.own_path(), kept.queue)?;
        require!(passing.address != kept.address, "two live handles are equal");
        harness.round_trip(&passing, &pattern(16, round))?;
        harness.destroy_address(passing.address);
    }
    harness.round_trip(&kept, b"the first handle still works").map(drop)
}

/// Every link listens to the broadcast group and to all nodes of both IP versions, and has a handle
/// for the first of these and for a peer.
fn room<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let (route, pkey) = (harness.loopback()?, harness.adapter.pkey(0)?);
    for number in 1..=3 {
        let group = Ipv6Addr::new(0xff02, 0, 0, 0xc0de, 0, 0, 0, number);
        let mut path = Path { lid: Lid::new(0xc000 + number), ..Path::default() };
        path.route.gid = Gid::for_ip_group(group.into(), pkey);
        harness.attach(route.queue, &path)?;
        harness.route(route.queue, &harness.own_path(), route.queue)?;
    }
    harness.fill_receives()?;
    harness.round_trip(&route, b"with three groups and four handles").map(drop)
}

/// A link itself, as far as its probe. Its partition is one that the port lacks, so it joins nothing.
pub(super) fn link<A: Adapter + Management>(mut adapter: A, mut wait: impl FnMut()) -> Outcome {
    let count = adapter.port()?.pkey_count.min(128);
    let table: Vec<_> = (0..count).filter_map(|index| adapter.pkey(index).ok()).collect();
    let mut keys = (0x8001..0xffff).rev().map(PKey::new);
    let pkey = keys.find(|key| !table.iter().any(|other| other.same_partition(*key)));
    let config = Config { pkey, max_mtu: Mtu::BYTES_4096, ..Config::smallest() };
    let mut link = Link::new(adapter, config, Instant::ZERO)?;
    for pause in 0..PATIENCE {
        link.poll(Instant::from_millis(pause as i64));
        if link.probe().is_some() || matches!(link.state(), LinkState::Failed(_)) {
            break;
        }
        wait();
    }
    require!(link.probe().is_some(), "the link is {}", link.state());
    Ok(())
}

fn send_error<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let route = harness.loopback()?;
    harness.fill_receives()?;
    harness.adapter.restart_queue(route.queue)?;
    harness.round_trip(&route, b"restarting a healthy queue is harmless")?;

    let wrong_key = LKey::new(!harness.regions().send.lkey.get());
    // SAFETY: the range stays the send slot's, so an adapter that ignores keys may read it.
    unsafe { harness.send_altered(&route, b"wrong key", |buffer| buffer.lkey = wrong_key) }?;
    let failed = harness.next_sent()?;
    if failed.is_ok() {
        harness.expect(b"wrong key")?;
        return Err(Stop::Skipped("the adapter does not check local keys"));
    }
    // hfi1 and qib check the key during the post, and do not say why they refuse.
    let is_refused = matches!(failed, Err(WorkError::Protection | WorkError::Operation));
    require!(is_refused, "a send with a wrong key ended as {failed:?}");
    harness.send(&route, b"flushed")?;
    let flushed = harness.next_sent()?;
    require!(flushed == Err(WorkError::Flushed), "the send behind it ended as {flushed:?}");

    harness.adapter.restart_queue(route.queue)?;
    harness.poll()?;
    harness.arrived.retain(|arrived| !matches!(arrived, Err(WorkError::Flushed)));
    harness.fill_receives()?;
    harness.round_trip(&route, b"restarted").map(drop)
}

fn receive_error<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let route = harness.loopback()?;
    harness.post_receives(1, GRH_LEN + 64)?;
    harness.send(&route, &pattern(200, 0))?;
    if !harness.poll_until(|harness| !harness.arrived.is_empty())? {
        // As hfi1 and qib do. The buffer must then serve the next datagram.
        harness.round_trip(&route, b"short enough")?;
        return Err(Stop::Skipped("the adapter drops a datagram that exceeds its buffer"));
    }
    let arrived = harness.next_arrived()?.map(|datagram| datagram.received);
    // Soft-RoCE blames the work request, not its length.
    let is_refused = matches!(arrived, Err(WorkError::Length | WorkError::Operation));
    require!(is_refused, "too short a receive ended as {arrived:?}");
    let sent = harness.next_sent()?;
    require!(matches!(sent, Ok(()) | Err(WorkError::Flushed)), "its send ended as {sent:?}");

    harness.adapter.restart_queue(route.queue)?;
    harness.fill_receives()?;
    harness.round_trip(&route, b"restarted").map(drop)
}

fn inline<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    const UNSUPPORTED: Stop = Stop::Skipped("the adapter takes no inline sends");
    let queue = harness.open_queue(0, MAX_INLINE).map_err(|_| UNSUPPORTED)?;
    let route = harness.route(queue, &harness.own_path(), queue)?;
    harness.fill_receives()?;
    let payload = pattern(MAX_INLINE as usize, 0);
    if !harness.send_inline(&route, &payload)? {
        return Err(UNSUPPORTED);
    }
    let sent = harness.next_sent()?;
    require!(sent.is_ok(), "it ended as {sent:?}");
    harness.expect(&payload).map(drop)
}

fn paths<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    let (source_gid, pkey) = (harness.port.gid, harness.adapter.pkey(0)?);
    let mut query = PathRecord { source_gid, pkey, ..PathRecord::default() };
    query.path.route.gid = source_gid;
    // Two limited members have no path, even when they are one port.
    if pkey.is_full_member() {
        let answer = harness.ask(Method::Get, mask::PATH, Record::Path(query))?;
        require!(answer.status == Status::OK, "a path to itself got {}", answer.status);
        let Record::Path(PathRecord { path, .. }) = answer.record else { return other_record() };
        require!(path.lid == harness.port.lid, "its path to itself leads to LID {}", path.lid);
        let queue = harness.open_queue(0, 0)?;
        let route = harness.route(queue, &path, queue)?;
        harness.fill_receives()?;
        harness.round_trip(&route, b"along the path")?;
    }
    query.path.route.gid = Gid::link_local(Guid::new(!source_gid.guid().get()));
    let answer = harness.ask(Method::Get, mask::PATH, Record::Path(query))?;
    require!(answer.status != Status::OK, "there is a path to a port that does not exist");
    Ok(())
}

fn other_record<T>() -> Result<T, Stop> {
    Err(Stop::Failed("the answer holds another kind of record".into()))
}

/// Joins or leaves a group that only this port uses, and returns the way to it.
fn set_membership<A: Adapter + Management>(
    harness: &mut Harness<'_, A>,
    method: Method,
    mask: u64,
) -> Result<Path, Stop> {
    let (port_gid, pkey) = (harness.port.gid, harness.adapter.pkey(0)?.as_full_member());
    let group =
        Ipv6Addr::from_bits(0xff02 << 112 | 0xc0de << 64 | u128::from(port_gid.guid().get()));
    let (mtu, join_state) = (Some(harness.port.mtu), join_state::FULL_MEMBER);
    let mut record =
        MemberRecord { port_gid, pkey, qkey: QKEY, mtu, join_state, ..Default::default() };
    record.path.route.gid = Gid::for_ip_group(group.into(), pkey);
    let answer = harness.ask(method, mask, Record::Member(record))?;
    require!(answer.status == Status::OK, "{method:?} of a membership got {}", answer.status);
    let Record::Member(MemberRecord { path, .. }) = answer.record else { return other_record() };
    Ok(path)
}

fn multicast<A: Adapter + Management>(harness: &mut Harness<'_, A>) -> Outcome {
    /// Leaves the new group's MTU and rate to the subnet administrator.
    const CREATE: u64 = 0x1_30c7;
    let group = set_membership(harness, Method::Set, CREATE)?;
    let outcome = use_group(harness, &group);
    outcome.and(set_membership(harness, Method::Delete, mask::LEAVE).map(drop))
}

fn use_group<A: Adapter + Management>(harness: &mut Harness<'_, A>, group: &Path) -> Outcome {
    require!(group.lid.is_multicast(), "the group's LID is {}", group.lid);
    let unicast = harness.loopback()?;
    let route = harness.route(unicast.queue, group, Qpn::MULTICAST)?;
    harness.attach(route.queue, group)?;
    harness.adapter.restart_queue(route.queue)?;
    round_trip_with_grh(harness, &route, group, "multicast came without a GRH")?;

    harness.detach_all();
    harness.send_and_wait(&route, b"to a group that the queue has left")?;
    harness.round_trip(&unicast, b"unicast").map(drop)
}
