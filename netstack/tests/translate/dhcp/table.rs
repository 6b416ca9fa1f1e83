//! Which requests are remembered, when the table holds four for each side.

use smoltcp::time::Duration;

use super::*;

impl Driver {
    /// Whether the offer for a request that a guest sent reaches that guest.
    fn answers(&mut self, sent: &Message, number: u8) -> bool {
        self.receive(&offer().answering(sent)).chaddr() == guest(number)
    }

    fn ask(&mut self, number: u8, xid: u32) -> Message {
        self.send_from_guest(&discover().numbered(xid), guest(number))
    }
}

#[test]
fn a_guest_that_floods_loses_only_its_own_requests() {
    let mut driver = driver();
    let before = driver.ask(1, 0);
    let flood = |driver: &mut Driver, xids| {
        let flooder = Sender { mac: guest(9), is_first_station: false };
        for xid in xids {
            let spoofed = discover().numbered(xid).ethernet(guest(xid as u8));
            driver.try_send(&spoofed, &flooder).unwrap();
        }
    };
    flood(&mut driver, 100..200);
    let during = driver.ask(2, 0);
    flood(&mut driver, 200..300);
    assert!(driver.answers(&before, 1) && driver.answers(&during, 2));
    assert_eq!(driver.counters.dhcp_requests_forgotten, 198);
}

#[test]
fn a_peer_that_floods_loses_only_its_own_requests() {
    let mut driver = driver();
    let request = discover().hardware(32, &[1; 8]).flag(true);
    let seen = driver.receive(&request);
    for xid in 0..100 {
        driver.receive_at(&request.numbered(xid), &Arrival { source: guest(9), station: None });
    }
    let reply = offer().answering(&request);
    assert_eq!(driver.send(&reply.ethernet(seen.chaddr())).0, reply.hardware(32, &[1; 8]));
    assert_eq!(driver.counters.dhcp_requests_forgotten, 97);
}

#[test]
fn retransmissions_take_no_room_and_do_not_make_their_sender_the_largest() {
    let mut driver = driver();
    let largest = [0, 1, 2].map(|xid| driver.ask(1, xid));
    let repeated = (0..10).map(|_| driver.ask(2, 0)).last().unwrap();
    driver.ask(1, 0);
    driver.ask(3, 0);
    assert_eq!(largest.map(|sent| driver.answers(&sent, 1)), [true, false, true]);
    assert!(driver.answers(&repeated, 2));
}

#[test]
fn requests_that_are_answered_or_old_make_room_first_and_are_no_loss() {
    let mut driver = driver();
    let sent = [1, 2, 3, 4].map(|number| driver.ask(number, 0));
    assert!(driver.answers(&sent[2], 3));
    driver.ask(5, 0);
    assert!(!driver.answers(&sent[2], 3));

    driver.link.now += Duration::from_secs(70);
    let sent = [0, 1, 2, 3].map(|xid| driver.ask(6, xid));
    assert!(sent.iter().all(|sent| driver.answers(sent, 6)));
    assert_eq!(driver.counters.dhcp_requests_forgotten, 0);
}

#[test]
fn an_invalid_request_or_one_that_nobody_answers_is_not_remembered() {
    let mut driver = driver();
    let (sent, _) = driver.send(&discover());
    let other = discover().flag(true);
    for invalid in [
        Message(changed(&other.0, 10, &[0x12, 0x34])),
        Message(changed(&other.0, 26, &[0x12, 0x34])),
        other.ports(68, 68),
        other.with(270, &[2]),
        other.with(270, &[7]),
    ] {
        driver.send(&invalid);
        let expected = offer().answering(&discover()).ethernet(MAC).flag(false);
        assert_eq!(driver.receive(&offer().answering(&sent)), expected);
    }

    let request = discover().hardware(32, &[1; 8]);
    let stand_in = driver.receive(&request).chaddr();
    driver.receive(&Message(changed(&request.flag(true).0, 26, &[0x12, 0x34])));
    let reply = offer().answering(&request);
    let expected = reply.hardware(32, &[1; 8]).flag(false);
    assert_eq!(driver.send(&reply.ethernet(stand_in)).0, expected, "nor one from the fabric");
}

#[test]
fn a_replay_forgets_the_oldest_and_counts_each_reply_that_comes_too_late() {
    let mut driver = replay();
    let networkd = Message::recorded("networkd-discover");
    driver.receive(&offer());
    let seen: Vec<_> = (0..6).map(|xid| driver.receive(&networkd.numbered(xid)).chaddr()).collect();
    assert_eq!(driver.counters.dhcp_requests_forgotten, 0);
    let agree = (0..6).map(|xid| driver.receive(&offer().numbered(xid)).chaddr() == seen[0]);
    assert_eq!(agree.collect::<Vec<_>>(), [false, false, true, true, true, true]);
    assert_eq!(driver.counters.dhcp_requests_forgotten, 2);
}
