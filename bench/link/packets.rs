//! Small packets from one `Link` to another in a second process. Neither sleeps.

use std::time::{Duration, Instant};

use ipoib::internal::Runtime;

use crate::frames::{arp_frame, arp_sender, frame, udp};
use crate::{RUN_TIME, open, spawn_peer};

const WARM_UP: Duration = Duration::from_millis(300);

pub fn receive(fabric: &str) {
    let mut runtime = open(&fabric.parse().expect("a device name"));
    let mut sender = spawn_peer("packets-sender", fabric);
    let request = arp_frame(runtime.mac());
    let len = 14 + udp().len();
    let count_for = |runtime: &mut Runtime, time: Duration| {
        let (start, mut count) = (Instant::now(), 0u64);
        while start.elapsed() < time {
            runtime.poll();
            let link = runtime.link_mut().expect("a link");
            while let Some(is_data) = link.receive(|frame| frame.len() == len) {
                count += u64::from(is_data);
            }
        }
        count as f64 / start.elapsed().as_secs_f64()
    };
    while count_for(&mut runtime, WARM_UP) == 0.0 {
        assert!(sender.try_wait().is_ok_and(|status| status.is_none()), "the sender has ended");
        // Lost while either link is still down, and then repeated.
        let _ = runtime.link_mut().expect("a link").send(&request);
    }
    println!("udp64_kpps={:.0}", count_for(&mut runtime, RUN_TIME) / 1e3);
    sender.kill().and_then(|()| sender.wait()).expect("the sender's end");
}

/// Ends by itself, should the receiver die without ending it.
pub fn send(fabric: &str) {
    let (mut runtime, start, mut data) =
        (open(&fabric.parse().expect("a device name")), Instant::now(), None);
    while start.elapsed() < 5 * RUN_TIME {
        runtime.poll();
        let link = runtime.link_mut().expect("a link");
        while let Some(peer) = link.receive(arp_sender) {
            data = data.or(peer.map(|peer| frame(peer, link.mac(), 0x0800, &udp())));
        }
        if let Some(data) = &data {
            (0..128).take_while(|_| link.send(data).is_ok()).for_each(drop);
        }
    }
}
