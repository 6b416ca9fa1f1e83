//! Traffic that goes on while something happens to a driver, and of which none may be lost.

use std::collections::BTreeSet;
use std::io::{BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use crate::node::Host;
use crate::process::PATIENCE;

/// Runs `event` while `from` pings each address, 5 ms apart and in rounds of `count`, and sends a
/// TCP stream to the last.
pub fn without_loss<T>(
    from: Host,
    to: &[(Host, IpAddr)],
    count: usize,
    event: impl FnOnce() -> T,
) -> T {
    to.iter().for_each(|&(_, address)| from.ping(address, ""));
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _end = SetOnDrop(is_over);
        for &(_, address) in to {
            scope.spawn(move || {
                ping_round(from, address, count, "-i 0.005");
                while !is_over.load(Ordering::Relaxed) {
                    ping_round(from, address, count, "-i 0.005");
                }
            });
        }
        let &(host, address) = to.last().unwrap();
        let listener = host.within(|| TcpListener::bind((address, 0)).unwrap());
        let server = listener.local_addr().unwrap();
        let sender = from.within(|| TcpStream::connect_timeout(&server, PATIENCE).unwrap());
        let receiver = listener.accept().unwrap().0;
        scope.spawn(move || stream(sender, receiver, is_over));
        thread::sleep(Duration::from_millis(200));
        event()
    })
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// With a deadline, ping goes on until it has that many answers, so a slow last one is no loss.
/// In a handover a later ping can overtake one, so a few more are sent, and not checked.
pub fn ping_round(from: Host, to: IpAddr, count: usize, options: &str) {
    let output = from.run(&format!("ping -n {options} -c {} -w 120 {to}", count + 10));
    let number = |line: &str| line.split_once("icmp_seq=")?.1.split_once(" ttl")?.0.parse().ok();
    let answered: BTreeSet<usize> = output.lines().filter_map(number).collect();
    let lost: Vec<_> = (1..=count).filter(|number| !answered.contains(number)).collect();
    assert!(lost.is_empty() && !output.contains("DUP"), "pings to {to} were lost: {lost:?}");
}

/// Each block is numbered. The stream leaves room for the pings.
fn stream(mut sender: TcpStream, receiver: TcpStream, is_over: &AtomicBool) {
    let block = |number: u32| number.to_be_bytes().repeat(4096);
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    let (mut receiver, mut arrived) = (BufReader::new(receiver), block(0));
    for number in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        sender.write_all(&block(number)).unwrap();
        receiver.read_exact(&mut arrived).unwrap();
        assert!(arrived == block(number), "block {number} was damaged");
        thread::sleep(Duration::from_millis(2));
    }
}
