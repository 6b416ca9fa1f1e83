use std::collections::BTreeSet;
use std::time::Instant;

use ipoib_netstack::{Config, DownReason, ErrorKind};

use super::*;
use crate::port::PortOptions;

const PATIENCE: Duration = Duration::from_secs(60);

fn run_until_up(runtime: &mut Runtime) {
    let is_up = |runtime: &mut Runtime| Ok::<_, Error>(runtime.state().is_up());
    assert_eq!(runtime.run_until([], PATIENCE, is_up), Ok(true));
}

fn up(fabric: &DeviceName, options: PortOptions) -> Runtime {
    let mut runtime = Runtime::open(fabric, options, Config::default()).unwrap();
    run_until_up(&mut runtime);
    runtime
}

fn unplug(runtime: &mut Runtime) {
    let why = Error::new(ErrorKind::AdapterGone, "it is unplugged", "plug it in");
    runtime.active.close(why, &runtime.epoll, runtime.now());
}

/// Returns the address that `listener` next hears in an ARP packet.
fn next_announced(speaker: &mut Runtime, listener: &mut Runtime) -> IpAddr {
    let start = Instant::now();
    loop {
        assert!(start.elapsed() < PATIENCE);
        speaker.poll();
        listener.poll();
        let frame = listener.link_mut().unwrap().receive(<[u8]>::to_vec).unwrap_or_default();
        if frame.get(12..14) == Some(&[0x08, 0x06]) {
            return <[u8; 4]>::try_from(&frame[28..32]).unwrap().into();
        }
    }
}

#[test]
fn counters_stay_and_grow_while_the_adapter_is_away_and_after_it_returns() {
    let fabric = DeviceName::private_fabric().unwrap();
    let [mut runtime, mut peer] = [(); 2].map(|()| up(&fabric, PortOptions::default()));
    runtime.set_addresses([[192, 0, 2, 1].into()]);
    next_announced(&mut runtime, &mut peer);
    runtime.count_drop(DropReason::HostRefused);
    let (mac, sent) = (runtime.mac(), runtime.counters().sent_packets);
    assert!(sent > 0);

    unplug(&mut runtime);
    assert!(runtime.link().is_none());
    assert!(matches!(runtime.state(), LinkState::Down(DownReason::Adapter(_))));
    assert_eq!(runtime.counters().sent_packets, sent);
    runtime.count_drop(DropReason::HostRefused);
    assert_eq!(runtime.counters().dropped(DropReason::HostRefused), 2);

    run_until_up(&mut runtime);
    assert_eq!((runtime.reopens(), runtime.link().unwrap().mac()), (1, mac));
    assert_eq!(runtime.counters().dropped(DropReason::HostRefused), 2);
    assert!(runtime.counters().sent_packets >= sent);
}

#[test]
fn the_addresses_that_are_announced_after_a_return_are_the_present_ones() {
    let fabric = DeviceName::private_fabric().unwrap();
    let mut runtime = up(&fabric, PortOptions::default());
    let [old, new] = [1, 2].map(|host| IpAddr::from([192, 0, 2, host]));
    runtime.set_addresses([old]);
    unplug(&mut runtime);
    runtime.set_addresses([new]);
    let mut peer = up(&fabric, PortOptions::default());
    for _ in 0..2 {
        assert_eq!(next_announced(&mut runtime, &mut peer), new);
    }
}

/// Gives `sender` a send-only membership of a group that the returned runtime keeps alive.
fn send_to_a_listener(fabric: &DeviceName, sender: &mut Runtime) -> Runtime {
    let (mut listener, group) = (up(fabric, PortOptions::default()), [239, 0, 0, 1]);
    listener.follow_host(&HostFacts { groups: vec![(None, group.into())], ..<_>::default() });
    let mut frame = [0; 14 + 20 + 8 + 5];
    let packet = etherparse::PacketBuilder::ethernet2(sender.mac().octets(), [1, 0, 94, 0, 0, 1]);
    packet.ipv4([192, 0, 2, 1], group, 1).udp(9, 9).write_to_slice(&mut frame, b"hello").unwrap();
    let has_heard = listener.run_until([], Duration::from_secs(20), |listener| {
        let _ = sender.link_mut().unwrap().send(&frame);
        sender.poll();
        let heard = listener.link_mut().unwrap().receive(|frame| frame.ends_with(b"hello"));
        Ok::<_, Error>(heard == Some(true))
    });
    assert_eq!(has_heard, Ok(true));
    listener
}

#[test]
fn a_runtime_that_is_dropped_leaves_its_groups_only_if_told_to() {
    // The class of subnet administration, its version, and Delete or DeleteResp.
    let deletion = |bytes: &[u8]| match *bytes {
        [1, 0x03, 2, method @ (0x15 | 0x95), ..] => Some(method),
        _ => None,
    };
    for may_leave in [false, true] {
        let fabric = DeviceName::private_fabric().unwrap();
        let mut runtime = up(&fabric, PortOptions::default());
        let _listener = send_to_a_listener(&fabric, &mut runtime);
        runtime.set_leaves_groups(may_leave);
        let (sender, methods) = std::sync::mpsc::channel();
        runtime.link_mut().unwrap().observe(Box::new(move |_, bytes| {
            deletion(bytes).into_iter().for_each(|method| sender.send(method).unwrap());
        }));
        drop(runtime);
        let methods: BTreeSet<_> = methods.iter().collect();
        assert_eq!(methods, if may_leave { [0x15, 0x95].into() } else { [].into() });
    }
}

#[test]
fn the_port_is_released_at_once_and_a_failed_reopening_loses_nothing() {
    let fabric = DeviceName::private_fabric().unwrap();
    let options = PortOptions { guid: "0x77".parse().ok(), ..PortOptions::default() };
    let mut runtime = up(&fabric, options.clone());
    runtime.count_drop(DropReason::HostRefused);
    unplug(&mut runtime);
    let unplugged = runtime.state().clone();

    let rival = Port::open(&fabric, &options).unwrap();
    let was_refused = |runtime: &mut Runtime| Ok::<_, Error>(*runtime.state() != unplugged);
    assert_eq!(runtime.run_until([], PATIENCE, was_refused), Ok(true));
    assert!(runtime.link().is_none());
    drop(rival);
    run_until_up(&mut runtime);
    assert_eq!(runtime.counters().dropped(DropReason::HostRefused), 1);
}
