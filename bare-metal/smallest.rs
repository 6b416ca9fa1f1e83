//! One link and little else, for the size of its code and of its stack.
#![no_std]
#![no_main]

extern crate alloc;

mod board;
#[path = "../netstack/examples/firmware/memory.rs"]
mod memory;
#[path = "../netstack/examples/firmware/nic.rs"]
mod nic;
#[path = "../netstack/examples/firmware/subnet.rs"]
mod subnet;

use alloc::boxed::Box;

use ipoib_netstack::smoltcp::time::Instant;
use ipoib_netstack::{Config, Error, ErrorKind, Link};

use self::memory::DmaMemory;
use self::nic::Nic;
use self::subnet::Subnet;

const MOST_STACK: usize = 8000;
/// How far below the caller the stack is marked.
const MARKED: usize = 64 << 10;
const MARK: u32 = 0x5ac3_5ac3;

static DMA: [DmaMemory<{ (16 + 24) * (2048 + 128) }>; 2] = [const { DmaMemory::new() }; 2];

/// How many bytes of stack `work` uses, by the marks that it overwrites.
#[inline(never)]
fn stack_of<T>(work: &mut dyn FnMut() -> T) -> (T, usize) {
    let top: *mut u32;
    // SAFETY: it only reads the stack pointer.
    unsafe {
        #[cfg(target_arch = "arm")]
        core::arch::asm!("mov {}, sp", out(reg) top);
        #[cfg(target_arch = "riscv32")]
        core::arch::asm!("mv {}, sp", out(reg) top);
    }
    let mut words = MARKED / 4;
    while words > 0 {
        // SAFETY: nothing lives below the stack pointer, no interrupt is enabled, and the stack has
        // the rest of the RAM.
        unsafe { top.sub(words).write_volatile(MARK) };
        words -= 1;
    }
    let result = core::hint::black_box(work)();
    // SAFETY: as above.
    let deepest =
        (1..=MARKED / 4).rfind(|&words| unsafe { top.sub(words).read_volatile() } != MARK);
    (result, 4 * deepest.unwrap_or_default())
}

/// Asks for the other link's address, and answers its question: with ARP, a path and a unicast.
fn talk(link: &mut Link<Nic<'_>>, host: u8) -> bool {
    let (mac, mut frame) = (link.mac().octets(), [0; 42]);
    let head = [8, 6, 0, 1, 8, 0, 6, 4, 0];
    let mut send = |link: &mut Link<_>, to: [u8; 6], operation: u8| {
        let parts: [&[u8]; 8] =
            [&to, &mac, &head, &[operation], &mac, &[10, 0, 0, host], &to, &[10, 0, 0, 3 - host]];
        frame.iter_mut().zip(parts.into_iter().flatten()).for_each(|(place, byte)| *place = *byte);
        link.send(&frame).is_ok()
    };
    let heard = link
        .receive(|it| (it[12..14] == [8, 6]).then(|| (it[21], *it[6..].first_chunk().unwrap())));
    match heard {
        Some(Some((1, asker))) => _ = send(link, asker, 2),
        None if host == 1 => _ = send(link, [255; 6], 1),
        _ => {}
    }
    matches!(heard, Some(Some((2, _))))
}

fn measure() -> Result<(), Error> {
    let subnet = Subnet::new();
    let open = |port: usize| {
        Link::new(Nic::new(DMA[port].take()?, &subnet, port), Config::smallest(), Instant::ZERO)
    };
    let (first, to_open) = stack_of(&mut || open(0).map(Box::new));
    let mut links = [first?, stack_of(&mut || open(1).map(Box::new)).0?];
    board::close_heap();
    // Five minutes take in the probe, the joins and their renewal, announcements and queries.
    let (answers, to_run) = stack_of(&mut || {
        let turn = |(now, host): (Instant, u8)| {
            let link = &mut links[usize::from(host - 1)];
            link.add_address([0xfd00, 0, 0, 0, 0, 0, 0, u16::from(host)].into());
            link.poll(now);
            talk(link, host)
        };
        let times = (0..3000).map(|tenths| Instant::from_millis(100 * tenths));
        times.flat_map(|now| [(now, 1), (now, 2)]).map(turn).filter(|&it| it).count()
    });
    semihosting::println!(
        "A link takes {to_open} bytes of stack to open and {to_run} to run. It got {answers} answers."
    );
    let is_good = answers > 0 && to_open.max(to_run) < MOST_STACK;
    is_good.then_some(()).ok_or(Error::new(
        ErrorKind::Other,
        "no answer, or too much stack",
        "see above",
    ))
}

#[board::entry]
fn main() -> ! {
    board::run(measure)
}
