//! Everything that a storm can do, and how it ends.

use ipoib::soft::{Addressing, Faults, Impairments, Impossible, PartitionConfig, SaState};
use ipoib_netstack::adapter::{PortState, WorkError};
use ipoib_netstack::{Gid, Mtu, PKey, QKey, Rate};
use smoltcp::time::Duration;

use crate::host::Host;
use crate::world::{PARTITIONS, World};

/// Strikes the world, or the node with this index.
type Fault = fn(&mut World<'_>, usize);

pub const ALL: &[(&str, Fault)] = &[
    ("loss, duplication and reordering", |world, _| {
        let [loss, mad_loss, duplication, reordering] =
            [(); 4].map(|()| world.pick([0, 5, 30, 60]));
        let max_delay = Duration::from_millis(world.pick([2, 100, 3000]));
        let receivers_overrun = world.random.chance(50);
        let impairments =
            Impairments { loss, mad_loss, duplication, reordering, max_delay, receivers_overrun };
        world.fabric.set_impairments(impairments);
    }),
    ("a slow adapter", |world, node| {
        let delay = Duration::from_millis(world.pick([0, 1, 30, 400]));
        world.fabric.set_send_delay(world.nodes[node].id, delay);
    }),
    ("the SA falls silent or dies", |world, _| {
        let state = world.pick([SaState::Silent, SaState::Dead, SaState::Serving]);
        world.fabric.set_sa_state(state);
    }),
    ("the SM restarts", |world, _| world.fabric.restart_sm()),
    ("the SM restarts unannounced", |world, _| world.fabric.restart_sm_quietly()),
    ("the SM moves", |world, _| world.fabric.move_sm()),
    ("MLIDs run out or are shared", |world, _| {
        let (limit, is_shared) = (world.pick([None, Some(4), Some(16)]), world.random.chance(50));
        world.fabric.set_mlid_limit(limit);
        world.fabric.set_mlid_sharing(is_shared);
    }),
    ("another user of the port leaves its groups", |world, node| {
        world.fabric.forget_memberships(world.nodes[node].id);
    }),
    ("a partition loses its group", |world, _| {
        let (_, pkey) = world.pick(PARTITIONS);
        world.fabric.remove_partition(pkey);
    }),
    ("a partition's Q_Key, MTU or rate changes", |world, _| {
        let (_, pkey) = world.pick(PARTITIONS);
        let qkey = QKey::new(world.pick([0x0b1b, 0x1234, 0x8001_0b1b]));
        let mtu = Mtu::from_code(world.pick([3, 4, 4, 5])).unwrap();
        let rate = Rate::from_megabits(world.pick([10_000, 40_000, 400_000])).unwrap();
        world.fabric.add_partition(PartitionConfig { pkey, qkey, mtu, rate });
        if world.random.chance(50) {
            world.fabric.restart_sm();
        }
    }),
    ("a cable is pulled or replugged", |world, node| {
        let state = world.pick([PortState::Down, PortState::Initializing, PortState::Active]);
        world.fabric.set_port_state(world.nodes[node].id, state);
    }),
    ("a cable flaps", |world, node| {
        world.fabric.set_cable(world.nodes[node].id, false);
        world.fabric.set_cable(world.nodes[node].id, true);
    }),
    ("a LID changes", |world, node| _ = world.fabric.change_lid(world.nodes[node].id)),
    ("a P_Key table changes", |world, node| {
        let mut pkeys =
            PARTITIONS.map(|(_, pkey)| PKey::new(pkey.get() & world.pick([!0, !0, 0x7fff, 0])));
        pkeys.rotate_left(world.pick([0, 0, 1, 2]));
        world.fabric.set_pkeys(world.nodes[node].id, &pkeys);
    }),
    ("the driver restarts", |world, node| {
        let addressing =
            world.pick([Addressing::Wide, Addressing::Bits32, Addressing::ScatteredIommu]);
        world.nodes[node].next_faults = Faults { addressing, ..Faults::default() };
        world.nodes[node].stop(&world.fabric);
    }),
    ("the adapter is removed", |world, node| {
        world.nodes[node].may_fail = true;
        world.fabric.remove_adapter(world.nodes[node].id);
    }),
    ("the driver starts on a broken DMA path", |world, node| {
        let mut faults = broken_dma(world);
        faults.cannot_register = world.random.chance(10);
        world.nodes[node].next_faults = faults;
        world.nodes[node].stop(&world.fabric);
    }),
    ("the driver starts with one of the cache's hooks left out", |world, node| {
        let hook = world.pick(["before_send", "before_receive", "after_receive"]);
        world.nodes[node].omissions.0 = Some(hook);
        world.nodes[node].stop(&world.fabric);
    }),
    ("the DMA path breaks under way", |world, node| {
        let faults = broken_dma(world);
        let node = &mut world.nodes[node];
        (node.may_fail, node.must_fail, node.blames_link) = (true, false, true);
        world.fabric.set_faults(node.id, |present| *present = faults);
    }),
    ("one work request fails", |world, node| {
        let error = world.pick([WorkError::Protection, WorkError::Length, WorkError::Other(21)]);
        let (is_send, node) = (world.random.chance(50), &mut world.nodes[node]);
        node.may_fail |= node.link.as_ref().is_some_and(|link| link.probe().is_none());
        world.fabric.set_faults(node.id, |faults| {
            *if is_send { &mut faults.fail_next_send } else { &mut faults.fail_next_receive } =
                Some(error);
        });
    }),
    ("the adapter runs short", |world, node| {
        let limits = [(); 3].map(|()| world.pick([None, Some(0), Some(1), Some(4)]));
        let depth = world.pick([None, Some(1), Some(3)]);
        world.fabric.set_faults(world.nodes[node].id, |faults| {
            [faults.max_queues, faults.max_addresses, faults.max_groups] = limits;
            faults.max_send_depth = depth;
        });
    }),
    ("a guest is replaced", |world, node| {
        let (mac, now) = (world.new_mac(), world.fabric.now());
        let guest = world.nodes[node].hosts.last_mut().unwrap();
        *guest = Host::new(guest.number, mac, guest.vlan, now);
    }),
    ("a host's process is stopped", |world, node| {
        world.stopped = Some((node, world.fabric.now() + Duration::from_secs(world.pick([1, 10]))));
    }),
];

fn broken_dma(world: &mut World<'_>) -> Faults {
    let mut faults = Faults { no_inline: world.random.chance(30), ..Faults::default() };
    match world.random.below(8) {
        0 => faults.no_read = true,
        1 => faults.no_write = true,
        2 => faults.stale_reads = true,
        3 => faults.lost_writes = true,
        4 => faults.negative_poll = true,
        5 => faults.truncated_addresses = true,
        6 => faults.unmapped_page = Some(0),
        _ => {
            let kind =
                world.pick([Impossible::UnknownId, Impossible::Repeated, Impossible::Length]);
            faults.impossible_completions = Some(kind);
        }
    }
    faults
}

/// Mends the fabric and the adapters, telling no link more than the real mending would.
pub fn end_all(world: &mut World<'_>) {
    let fabric = &world.fabric;
    fabric.set_impairments(Impairments::default());
    fabric.set_sa_state(SaState::Serving);
    fabric.set_mlid_limit(None);
    for (_, pkey) in PARTITIONS {
        let group = fabric.group(Gid::broadcast(pkey));
        let is_usable =
            |mtu, rate: Rate| mtu == Some(Mtu::BYTES_2048) && rate.megabits() <= Some(100_000);
        if !group.is_some_and(|group| is_usable(group.mtu, group.path.rate)) {
            fabric.add_partition(PartitionConfig::new(pkey));
        }
    }
    for node in &mut world.nodes {
        // A limited member's probe cannot see it, so that link has to be mended too.
        if std::mem::take(&mut node.omissions).1.is_some() && node.link.is_some() {
            node.stop(fabric);
        }
        (node.next_faults, node.must_fail) = (Faults::default(), false);
        fabric.set_faults(node.id, |faults| *faults = Faults::default());
        fabric.set_send_delay(node.id, Duration::ZERO);
        fabric.set_cable(node.id, true);
        let pkeys = PARTITIONS.map(|(_, pkey)| pkey);
        if fabric.pkeys(node.id) != pkeys {
            fabric.set_pkeys(node.id, &pkeys);
        }
    }
    world.stopped = None;
}
