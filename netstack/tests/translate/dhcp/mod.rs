//! Each expected message is a recorded one, edited as RFC 4390 says.

mod boot;
mod sizes;
mod table;

use std::collections::HashSet;

use ipoib_netstack::internal::translate::dhcp::{Arrival, Crossing, Dhcp, Rewritten, Sender};
use ipoib_netstack::{ClientId, Counters, DropReason, Guid, MacAddress};
use smoltcp::time::Instant;

use crate::support::*;

const LINK: Crossing = Crossing {
    partition: 0,
    guid: Guid::new(0x0002_c903_000b_6521),
    now: Instant::ZERO,
    is_replay: false,
};
const PORT: Sender = Sender { mac: MAC, is_first_station: true };
/// From the FNV-1a of "dhcp", that GUID and that MAC, by Python.
const XID_MASK: u32 = 0x7bb5_e6ae;
const PEER: MacAddress = MacAddress::new([6, 0, 0, 0, 0, 9]);
const BROADCAST: Arrival = Arrival { source: PEER, station: None };
const DEFAULT_ID: &str = "ff 30e36201 0003 0020 0002c903000b6521";
const NETWORKD_ID: &str = "ff 9ca46596 0002 0000ab11 dede0fabf5e9fca3";
const LEASE: [u8; 4] = [10, 0, 0, 118];

/// An IP packet with a DHCP message.
#[derive(Clone, Debug, PartialEq)]
struct Message(Vec<u8>);

impl Message {
    const OPTIONS: usize = 268;

    fn recorded(name: &str) -> Self {
        Self(recorded(name))
    }

    fn with(&self, offset: usize, value: &[u8]) -> Self {
        Self(resealed(changed(&self.0, offset, value)))
    }

    fn hardware(&self, kind: u8, address: &[u8]) -> Self {
        self.with(29, &[kind, address.len() as u8]).with(56, &[0; 16]).with(56, address)
    }

    fn ethernet(&self, mac: MacAddress) -> Self {
        self.hardware(1, &mac.octets())
    }

    fn infiniband(&self) -> Self {
        self.hardware(32, &[])
    }

    fn flag(&self, broadcast: bool) -> Self {
        self.with(38, &[u8::from(broadcast) << 7])
    }

    fn answering(&self, request: &Self) -> Self {
        self.with(32, request.xid())
    }

    /// With the xid that the port's own client has on the other side.
    fn masked(&self) -> Self {
        self.numbered(u32::from_be_bytes(self.xid().try_into().unwrap()) ^ XID_MASK)
    }

    fn numbered(&self, xid: u32) -> Self {
        self.with(32, &xid.to_be_bytes())
    }

    fn ports(&self, from: u16, to: u16) -> Self {
        self.with(20, [from, to].map(u16::to_be_bytes).as_flattened())
    }

    fn ciaddr(&self) -> Self {
        self.with(40, &LEASE)
    }

    fn unicast(&self) -> Self {
        self.with(16, &LEASE)
    }

    fn xid(&self) -> &[u8] {
        &self.0[32..36]
    }

    fn chaddr(&self) -> MacAddress {
        MacAddress::new(self.0[56..62].try_into().unwrap())
    }

    /// Where the first option with one of `codes` starts.
    fn find(&self, codes: &[u8]) -> usize {
        let mut at = Self::OPTIONS;
        while !codes.contains(&self.0[at]) {
            at += 2 + usize::from(self.0[at + 1]);
        }
        at
    }

    fn client_id(&self) -> Vec<u8> {
        let at = self.find(&[61]);
        self.0[at + 2..][..self.0[at + 1].into()].to_vec()
    }

    /// With option 61 replaced, added last or (if empty) removed, and no shorter than before.
    fn id(&self, id: &[u8]) -> Self {
        let (at, end) = (self.find(&[61, 255]), self.find(&[255]));
        let after = if at == end { at } else { at + 2 + usize::from(self.0[at + 1]) };
        let option = if id.is_empty() { vec![] } else { [&[61, id.len() as u8], id].concat() };
        let mut bytes = [&self.0[..at], &option, &self.0[after..=end]].concat();
        bytes.resize(bytes.len().max(self.0.len()), 0);
        Self(resealed(bytes))
    }

    fn options(&self, options: &str) -> Self {
        Self(resealed([&self.0[..Self::OPTIONS], &hex(options)].concat()))
    }

    /// Without padding.
    fn trimmed(&self) -> Self {
        Self(resealed(self.0[..=self.find(&[255])].to_vec()))
    }
}

struct Driver {
    dhcp: Dhcp,
    link: Crossing,
    counters: Counters,
}

impl Driver {
    fn new(style: ClientId) -> Self {
        Self { dhcp: Dhcp::new(4, style), link: LINK, counters: Counters::default() }
    }

    fn try_send(
        &mut self,
        message: &Message,
        from: &Sender,
    ) -> Result<(Message, Rewritten), DropReason> {
        let Self { dhcp, link, counters } = self;
        let mut rewritten = None;
        let out = in_slot(&message.0, |slot, len| {
            Ok(rewritten.insert(dhcp.to_infiniband(slot, len, (link, from), counters)?).len)
        })?;
        Ok((Message(out), rewritten.unwrap()))
    }

    /// Also gives whether it goes to the broadcast group.
    fn send(&mut self, message: &Message) -> (Message, bool) {
        let (out, rewritten) = self.try_send(message, &PORT).unwrap();
        (out, rewritten.broadcast)
    }

    fn send_from_guest(&mut self, message: &Message, mac: MacAddress) -> Message {
        let guest = Sender { mac, is_first_station: false };
        self.try_send(&message.ethernet(mac), &guest).unwrap().0
    }

    fn receive_at(&mut self, message: &Message, arrival: &Arrival) -> Message {
        let Self { dhcp, link, counters } = self;
        let convert = |slot: &mut [u8], len| dhcp.to_ethernet(slot, len, (link, arrival), counters);
        Message(in_slot(&message.0, convert).unwrap())
    }

    fn receive(&mut self, message: &Message) -> Message {
        self.receive_at(message, &BROADCAST)
    }
}

fn driver() -> Driver {
    Driver::new(ClientId::default())
}

fn replay() -> Driver {
    Driver { link: Crossing { is_replay: true, ..LINK }, ..driver() }
}

/// Has no option 61 and no broadcast flag.
fn discover() -> Message {
    Message::recorded("dhclient-discover")
}

fn offer() -> Message {
    Message::recorded("dnsmasq-offer")
}

fn guest(number: u8) -> MacAddress {
    MacAddress::new([0x52, 0x54, 0, 0x12, 0x34, number])
}

#[test]
fn an_ethernet_discover_takes_the_form_of_rfc_4390() {
    for request in [discover(), Message::recorded("udhcpc-discover")] {
        let expected = request.infiniband().masked().flag(true).id(&hex(DEFAULT_ID));
        assert_eq!(driver().send(&request), (expected, true));
    }
}

#[test]
fn networkds_discover_comes_out_as_it_sends_it_on_linuxs_ipoib() {
    let linux = Message::recorded("networkd-discover");
    assert_eq!(driver().send(&linux.ethernet(MAC).flag(false)), (linux.masked(), true));
}

#[test]
fn an_offer_in_any_form_reaches_its_client_as_its_own() {
    for own_id in ["", "01 02005e100001", NETWORKD_ID].map(hex) {
        for flag in [false, true] {
            let mut driver = driver();
            let (sent, _) = driver.send(&discover().id(&own_id).flag(flag));
            for (kind, address) in
                [(32, ""), (32, "0002c90b6521"), (1, "0002c90b6521"), (32, "0002c903000b6521")]
            {
                let reply = offer().answering(&sent).hardware(kind, &hex(address));
                let expected = reply.ethernet(MAC).answering(&discover()).flag(flag);
                assert_eq!(driver.receive(&reply), expected);
                let echoing = driver.receive(&reply.id(&sent.client_id()));
                assert_sealed(&echoing.0);
                assert_eq!(echoing.trimmed(), expected.id(&own_id).trimmed());
            }
        }
    }
}

#[test]
fn a_renewal_has_no_broadcast_flag_and_its_unicast_reply_is_translated() {
    let mut driver = driver();
    let renewal = discover().with(270, &[3]).ciaddr().with(16, &[10, 0, 0, 1]);
    let expected = (renewal.infiniband().masked().id(&hex(DEFAULT_ID)), false);
    assert_eq!(driver.send(&renewal.flag(true)), expected);
    assert_eq!(driver.send(&renewal), expected);

    let ack = Message::recorded("dnsmasq-ack").answering(&renewal).ciaddr().unicast().flag(false);
    let arrival = Arrival { station: Some(MAC), ..BROADCAST };
    assert_eq!(driver.receive_at(&ack.masked(), &arrival), ack.ethernet(MAC));
    assert_eq!(
        self::driver().receive_at(&ack.masked(), &arrival),
        ack.ethernet(MAC),
        "even if forgotten"
    );
}

#[test]
fn each_style_gives_its_documented_id() {
    let own = "01 02005e100001";
    for (style, own_id, port_id, guest_id) in [
        ("rfc4361", "", DEFAULT_ID, "ff af3c9442 0003 0020 0002c903000b6521"),
        ("rfc4361", NETWORKD_ID, NETWORKD_ID, NETWORKD_ID),
        ("guid", NETWORKD_ID, "20 0002c903000b6521", "20 0002c903000b6521 525400123456"),
        (
            "mellanox",
            own,
            "ff 00000000 0002 000002c9 00 0002c903000b6521",
            "ff af3c9442 0002 000002c9 00 0002c903000b6521",
        ),
        // RFC 4361 §6.1, with the DUID-LL of RFC 8415 §11.4.
        ("mac", "", "ff 30e36201 0003 0001 02005e100001", "ff af3c9442 0003 0001 525400123456"),
        ("mac", NETWORKD_ID, NETWORKD_ID, NETWORKD_ID),
        ("keep", own, own, own),
        ("keep", "", DEFAULT_ID, "ff af3c9442 0003 0020 0002c903000b6521"),
    ] {
        let parsed: ClientId = style.to_uppercase().parse().unwrap();
        assert_eq!(parsed.to_string(), style);
        let (mut driver, request) = (Driver::new(parsed), discover().id(&hex(own_id)));
        assert_eq!(driver.send(&request).0.client_id(), hex(port_id), "{style}");
        assert_eq!(driver.send_from_guest(&request, guest(0x56)).client_id(), hex(guest_id));
    }
    assert!("duid".parse::<ClientId>().unwrap_err().remedy().contains("mellanox"));
}

#[test]
fn guests_with_equal_xids_each_get_their_own_reply() {
    let mut driver = driver();
    let sent = [1, 2, 3].map(|number| driver.send_from_guest(&discover(), guest(number)));
    assert_eq!(sent.iter().map(Message::xid).collect::<HashSet<_>>().len(), 3);
    assert_eq!(sent.iter().map(Message::client_id).collect::<HashSet<_>>().len(), 3);
    for (number, request) in (1..).zip(&sent) {
        assert_eq!(&driver.send_from_guest(&discover(), guest(number)), request, "retransmitted");
        let expected = offer().answering(&discover()).ethernet(guest(number)).flag(false);
        assert_eq!(driver.receive(&offer().answering(request)), expected);
    }
}

#[test]
fn clients_that_share_a_mac_keep_separate_ids() {
    let mut driver = driver();
    let ids = [&b""[..], b"\0web", b"\0db"].map(|id| driver.send(&discover().id(id)).0.client_id());
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), 3);
}

#[test]
fn replies_for_others_are_converted_but_not_to_our_clients_mac() {
    let mut driver = driver();
    let (sent, _) = driver.send(&discover());
    for (reply, partition) in [
        (offer(), 0),
        (offer().answering(&discover()), 0),
        (offer().answering(&sent).id(&hex(NETWORKD_ID)), 0),
        (offer().answering(&sent), 1),
    ] {
        driver.link.partition = partition;
        let out = driver.receive(&reply);
        assert!(out.chaddr() != MAC && out.chaddr().is_unicast());
        assert_eq!(out, reply.ethernet(out.chaddr()));
    }
}

#[test]
fn only_our_own_clients_push_a_transaction_out_and_the_oldest_first() {
    let mut driver = driver();
    let numbered = |message: Message, number| message.with(32, &[0, 0, 0, number]);
    for number in 0..5 {
        driver.send(&numbered(discover(), number));
    }
    for number in 100..200 {
        driver.receive(&numbered(Message::recorded("networkd-discover"), number));
    }
    let known =
        [0, 1, 4].map(|number| driver.receive(&numbered(offer(), number).masked()).chaddr() == MAC);
    assert_eq!(known, [false, true, true]);
}

#[test]
fn an_ethernet_server_sees_two_ipoib_clients_and_answers_in_their_form() {
    let mut driver = driver();
    let first = Message::recorded("networkd-discover");
    let second = first.id(&hex("20 0002c903000b6521")).flag(false);
    let seen = [&first, &second].map(|request| driver.receive(request));
    assert_eq!(seen[1].chaddr().to_string(), "96:69:3c:55:86:a5", "FNV-1a of the id, by Python");
    assert_ne!(seen[0].chaddr(), seen[1].chaddr());
    assert_eq!(
        self::driver().receive(&Message::recorded("networkd-release")).chaddr(),
        seen[0].chaddr()
    );

    for (request, seen, flag) in [(&first, &seen[0], true), (&second, &seen[1], false)] {
        assert_eq!(seen, &request.ethernet(seen.chaddr()).flag(true));
        let reply = offer().id(&request.client_id());
        let from_server = reply.ethernet(seen.chaddr());
        assert_eq!(driver.send(&from_server), (reply.flag(flag), true));
        assert_eq!(driver.send(&from_server.unicast()), (reply.flag(flag), true));
    }
}

#[test]
fn a_server_answers_a_renewal_by_unicast_even_if_it_leaves_ciaddr_out() {
    let mut driver = driver();
    let seen = driver.receive(&Message::recorded("networkd-request").ciaddr().flag(false));
    let ack = Message::recorded("dnsmasq-ack").unicast().flag(false);
    assert_eq!(driver.send(&ack.ethernet(seen.chaddr())), (ack, false));
}

#[test]
fn boot_firmware_keeps_its_chaddr() {
    let mut driver = driver();
    let request = Message::recorded("udhcpc-discover").ethernet(guest(7)).flag(true);
    assert_eq!(driver.receive(&request), request);
    let reply = offer().answering(&request).ethernet(guest(7));
    assert_eq!(driver.send(&reply), (reply.clone(), true));
    assert_eq!(driver.receive(&reply), reply, "and when the server is elsewhere");
}

#[test]
fn a_relay_on_our_side_talks_to_its_server_unchanged_and_to_its_client_in_ipoib_form() {
    let mut driver = driver();
    let relay = |message: &Message| message.with(52, &[10, 0, 0, 254]);
    let between_servers = |message: &Message| relay(message).with(16, &[10, 9, 0, 1, 0, 67, 0, 67]);
    let seen = driver.receive(&Message::recorded("networkd-discover"));
    let reply = offer().ethernet(seen.chaddr());
    for message in [&seen, &reply, &offer()].map(between_servers) {
        assert_eq!(driver.send(&message), (message.clone(), false));
        assert_eq!(driver.receive(&message), message);
    }
    assert_eq!(driver.send(&relay(&reply)), (relay(&offer()), true));

    let (sent, _) = driver.send(&discover());
    assert_eq!(driver.receive(&relay(&offer().answering(&sent))).chaddr(), MAC, "a relay there");
}

#[test]
fn both_halves_of_a_captured_exchange_agree_in_either_direction() {
    let mut driver = replay();
    let request = Message::recorded("udhcpc-discover");
    driver.send(&request);
    let reply = offer().answering(&request);
    let captured = reply.ethernet(MAC).flag(false).unicast().id(&request.client_id());
    assert_eq!(driver.send(&captured), (reply.id(&hex(DEFAULT_ID)), true));

    let seen = driver.receive(&Message::recorded("networkd-discover"));
    assert_eq!(driver.receive(&offer()), offer().ethernet(seen.chaddr()));
}

#[test]
fn a_reply_whose_request_is_missing_still_takes_ipoib_form() {
    assert_eq!(replay().send(&offer().ethernet(MAC).flag(false).unicast()), (offer(), true));
    let stand_in = driver().receive(&Message::recorded("networkd-discover")).chaddr();
    assert_eq!(driver().send(&offer().ethernet(stand_in).flag(false).unicast()), (offer(), true));
}

#[test]
fn an_id_split_over_overloaded_fields_is_read_whole_and_removed_everywhere() {
    let request = discover()
        .options("350101 340103 3d02 0061 ff")
        .with(136, &hex("3d01 62 0c01 68 ff"))
        .with(72, &hex("3d01 63 ff"));
    let mut driver = Driver::new(ClientId::Guid);
    let expected = discover()
        .options("350101 340103 3d09 200002c903000b6521 ff")
        .with(136, &hex("0c01 68 ff"))
        .with(72, &[0xff]);
    let (sent, _) = driver.send(&request);
    assert_eq!(sent, expected.infiniband().masked().flag(true));
    let reply = offer().answering(&sent).options("350102 3d04 200002c9 3d05 03000b6521 ff");
    assert_eq!(driver.receive(&reply).client_id(), b"\0abc");
}

#[test]
fn an_id_goes_before_the_relay_agent_option_and_a_missing_end_is_supplied() {
    for (options, expected) in [
        ("350101 5202 0100 ff", "350101 3d09 200002c903000b6521 5202 0100 ff"),
        ("350101 0000", "350101 3d09 200002c903000b6521 ff"),
    ] {
        let (sent, _) = Driver::new(ClientId::Guid).send(&discover().options(options));
        assert_eq!(sent, discover().options(expected).infiniband().masked().flag(true));
    }
}

#[test]
fn an_id_too_long_to_remember_is_not_echoed() {
    let mut driver = driver();
    let (sent, _) = driver.send(&discover().id(&[b'x'; 200]));
    let reply = offer().answering(&sent);
    let out = driver.receive(&reply.id(&sent.client_id()));
    assert_eq!(out.trimmed(), reply.ethernet(MAC).masked().flag(false).trimmed());
}

#[test]
fn bootp_keeps_its_chaddr_and_gains_only_the_flag() {
    let mut driver = driver();
    let request = discover().with(264, &[0; 64]);
    assert_eq!(driver.send(&request), (request.flag(true), true));
    let reply = request.with(20, &[0, 67, 0, 68]).with(28, &[2]);
    assert_eq!(driver.receive(&reply.flag(true)), reply);
}

#[test]
fn bad_checksums_stay_bad_and_an_absent_one_stays_absent() {
    let damaged = changed(&changed(&discover().0, 10, &[0, 0]), 26, &[0x12, 0x34]);
    assert_eq!(sums(&driver().send(&Message(damaged.clone())).0.0), sums(&damaged));
    assert_eq!(driver().send(&Message(changed(&discover().0, 26, &[0, 0]))).0.0[26..28], [0, 0]);
}

#[test]
fn malformed_messages_are_refused() {
    for message in [
        Message(resealed(discover().0[..263].to_vec())),
        Message(changed(&discover().0, 24, &[9, 0])),
        discover().with(28, &[3]),
        discover().options("350101 3d09 01"),
        discover().options("350101 340102 ff").with(72, &[12, 63]),
    ] {
        assert_eq!(driver().try_send(&message, &PORT), Err(DropReason::MalformedDhcp));
    }
    let Message(mut no_room) = discover().trimmed();
    let len = no_room.len();
    let Driver { mut dhcp, mut counters, .. } = driver();
    let result = dhcp.to_infiniband(&mut no_room, len, (&LINK, &PORT), &mut counters);
    assert_eq!(result, Err(DropReason::TooBig));
}
