//! Small packets from one `Link` to another in a second process. Neither sleeps.

use std::time::{Duration, Instant};

use ipoib::hosted::Hosted;
use ipoib::{Config, PortOptions};
use ipoib_netstack::MacAddress;

use crate::frames::{arp_request, frame, source_of, udp};
use crate::{RUN_TIME, spawn_peer};

const WARM_UP: Duration = Duration::from_millis(300);

fn open(fabric: &str) -> Hosted {
    let device = fabric.parse().expect("a device name");
    Hosted::open(&device, PortOptions::default(), Config::default()).expect("the software fabric")
}

pub fn receive(fabric: &str) {
    let mut hosted = open(fabric);
    let mut sender = spawn_peer("packets-sender", fabric);
    let mut request = [0; 28];
    arp_request(hosted.mac()).emit(&mut request);
    let request = frame(MacAddress::BROADCAST, hosted.mac(), 0x0806, &request);
    let len = 14 + udp().len();
    let count_for = |hosted: &mut Hosted, time: Duration| {
        let (start, mut count) = (Instant::now(), 0u64);
        while start.elapsed() < time {
            hosted.poll();
            let link = hosted.link_mut().expect("a link");
            while let Some(is_data) = link.receive(|frame| frame.len() == len) {
                count += u64::from(is_data);
            }
        }
        count as f64 / start.elapsed().as_secs_f64()
    };
    while count_for(&mut hosted, WARM_UP) == 0.0 {
        assert!(sender.try_wait().is_ok_and(|status| status.is_none()), "the sender has ended");
        // Lost while either link is still down, and then repeated.
        let _ = hosted.link_mut().expect("a link").send(&request);
    }
    println!("udp64_kpps={:.0}", count_for(&mut hosted, RUN_TIME) / 1e3);
    sender.kill().and_then(|()| sender.wait()).expect("the sender's end");
}

/// Ends by itself, should the receiver die without ending it.
pub fn send(fabric: &str) {
    let (mut hosted, start, mut data) = (open(fabric), Instant::now(), None);
    while start.elapsed() < 5 * RUN_TIME {
        hosted.poll();
        let link = hosted.link_mut().expect("a link");
        while let Some(peer) =
            link.receive(|frame| (frame[12..14] == [8, 6]).then(|| source_of(frame)))
        {
            data = data.or(peer.map(|peer| frame(peer, link.mac(), 0x0800, &udp())));
        }
        if let Some(data) = &data {
            (0..128).take_while(|_| link.send(data).is_ok()).for_each(drop);
        }
    }
}
