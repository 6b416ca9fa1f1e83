//! What the smallest link costs, in memory and for each packet.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use ipoib::smoltcp::phy::{Device, RxToken, TxToken};
use ipoib::smoltcp::time::{Duration, Instant};
use ipoib::{Config, Link};

use crate::heap;
use crate::memory::{DmaMemory, Window};
use crate::nic::Nic;
use crate::sockets::{Sockets, Stream, addresses_of, stack_on};
use crate::subnet::Subnet;

const WINDOW_LEN: usize = 128 << 10;
const BOOTED: Instant = Instant::from_millis_const(100);

fn window() -> Window {
    Box::leak(Box::new(DmaMemory::<WINDOW_LEN>::new())).take().unwrap()
}

fn boot(nic: Nic<'_>) -> Link<Nic<'_>> {
    let mut link = Link::new(nic, Config::smallest(), Instant::ZERO).unwrap();
    (0..BOOTED.total_millis()).for_each(|time| link.poll(Instant::from_millis(time)));
    assert!(link.state().is_up(), "{}", link.state());
    link
}

/// With `--nocapture` this prints the figures in docs/porting.md.
#[test]
fn the_smallest_link_fits_in_128_kib() {
    let subnet = Subnet::new();
    let nic = Nic::new(window(), &subnet, 0);
    let (link, tables) = heap::measure(|| boot(nic));
    let pools = [link.pools().send, link.pools().receive];
    let pools: usize = pools.iter().map(|pool| pool.slots * pool.slot_bytes).sum();
    let value = size_of_val(&link);
    // The adapter has moved to the heap.
    let tables = tables - size_of::<Nic<'_>>();
    let total = pools + tables + value;
    println!("pools {pools}, heap {tables}, Link itself {value}, total {total} bytes");
    assert!(total <= 128 << 10);
}

/// It runs for five simulated minutes, through rejoins, queries and expiring neighbours.
#[test]
fn the_smallest_link_carries_tcp_and_allocates_nothing() {
    for (to, _) in addresses_of(2) {
        let subnet = Subnet::new();
        let mut nodes = [0, 1].map(|port| {
            let nic = Nic::new(window(), &subnet, port);
            let mut link = Link::new(nic, Config::smallest(), Instant::ZERO).unwrap();
            let stack = stack_on(&mut link, &addresses_of(1 + port as u8), Instant::ZERO);
            (link, stack, Sockets::new())
        });
        let [(_, stack, sender), (_, _, receiver)] = &mut nodes;
        let mut stream = Stream::open(sender, stack.context(), receiver, to);

        let ((), allocated) = heap::measure(|| {
            let mut now = Instant::ZERO;
            while now < Instant::from_secs(300) {
                now += Duration::from_millis(if stream.arrived < 1 << 20 { 1 } else { 500 });
                for (link, stack, sockets) in &mut nodes {
                    stack.poll(now, link, &mut sockets.set);
                    link.flush();
                }
                let [(_, _, sender), (_, _, receiver)] = &mut nodes;
                stream.pump(sender, receiver);
            }
        });
        assert!(stream.arrived > 2 << 20, "{} bytes reached {to}", stream.arrived);
        assert_eq!(allocated, 0);
    }
}

/// The address of each copy of `bytes` in a board's DMA memory.
fn copies(memory: NonNull<[u8]>, bytes: &[u8]) -> Vec<*const u8> {
    // SAFETY: the memory is leaked, and its device runs only inside calls on this thread.
    let memory = unsafe { memory.as_ref() };
    memory.windows(bytes.len()).filter(|&found| found == bytes).map(<[u8]>::as_ptr).collect()
}

#[test]
fn tokens_are_the_very_bytes_that_the_adapter_reads_and_writes() {
    const PAYLOAD: &[u8] = b"written once, and read where it landed";
    let subnet = Subnet::new();
    let [(mut sender, sender_memory), (mut receiver, receiver_memory)] = [0, 1].map(|port| {
        let window = window();
        let memory = window.part(0, WINDOW_LEN).unwrap();
        (boot(Nic::new(window, &subnet, port)), memory)
    });
    let builder = etherparse::PacketBuilder::ethernet2(sender.mac().octets(), [0xff; 6]);
    let builder = builder.ipv4([192, 0, 2, 1], [255; 4], 1).udp(7, 7);
    let mut frame = vec![0; builder.size(PAYLOAD.len())];
    builder.write_to_slice(&mut frame, PAYLOAD).unwrap();
    let payload_at = frame.len() - PAYLOAD.len();

    let written = sender.transmit(BOOTED).unwrap().consume(frame.len(), |slot| {
        slot.copy_from_slice(&frame);
        slot[payload_at..].as_ptr()
    });
    sender.flush();
    assert_eq!(copies(sender_memory, PAYLOAD), [written]);

    let read = std::iter::repeat_with(|| {
        let (token, _) = Device::receive(&mut receiver, BOOTED).expect("the datagram arrives");
        token.consume(|slot| slot.ends_with(PAYLOAD).then(|| slot[payload_at..].as_ptr()))
    })
    .find_map(|address| address);
    assert_eq!(copies(receiver_memory, PAYLOAD), [read.unwrap()]);
}
