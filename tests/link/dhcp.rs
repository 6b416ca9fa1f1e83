//! DHCP through whole links (RFC 4390).

use std::collections::HashSet;
use std::net::Ipv4Addr;

use ipoib::soft::PortConfig;
use ipoib_netstack::internal::{HostFacts, LinkExt};
use ipoib_netstack::{ClientId, Config, Guid, MacAddress};

use crate::net::*;
use crate::packets::*;
use crate::warnings::warnings;

const GUID: [u8; 8] = [0, 2, 0xc9, 3, 0, 0x0b, 0x65, 0x21];
const NOBODY: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
const EVERYONE: Ipv4Addr = Ipv4Addr::BROADCAST;

/// The fields of a DHCP message that translation touches.
#[derive(Clone, Debug, Default, PartialEq)]
struct Message {
    is_reply: bool,
    htype: u8,
    hlen: u8,
    xid: u32,
    broadcast: bool,
    ciaddr: [u8; 4],
    chaddr: [u8; 16],
    id: Option<Vec<u8>>,
}

impl Message {
    fn ethernet(mac: MacAddress, xid: u32) -> Self {
        let mut chaddr = [0; 16];
        chaddr[..6].copy_from_slice(&mac.octets());
        Self { htype: 1, hlen: 6, xid, chaddr, ..Self::default() }
    }

    fn packet(&self, from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
        self.between((from, to), (68, 67))
    }

    fn between(&self, (from, to): (Ipv4Addr, Ipv4Addr), (client, server): (u16, u16)) -> Vec<u8> {
        let mut body = vec![0; 236];
        body[..3].copy_from_slice(&[1 + u8::from(self.is_reply), self.htype, self.hlen]);
        body[4..8].copy_from_slice(&self.xid.to_be_bytes());
        body[10] = u8::from(self.broadcast) << 7;
        body[12..16].copy_from_slice(&self.ciaddr);
        body[28..44].copy_from_slice(&self.chaddr);
        body.extend([99, 130, 83, 99, 53, 1, 1 + u8::from(self.is_reply)]);
        if let Some(id) = &self.id {
            body.extend([&[61, id.len() as u8][..], id].concat());
        }
        body.push(255);
        let (source, destination) = if self.is_reply { (server, client) } else { (client, server) };
        udp_between((from.into(), source), (to.into(), destination), &body)
    }

    fn read(packet: &[u8]) -> Self {
        assert_checksums(packet);
        let body = &packet[28..];
        let (mut options, mut id) = (&body[240..], None);
        while let [code @ 1..=254, len, rest @ ..] = options {
            let (value, rest) = rest.split_at(usize::from(*len));
            id = id.or((*code == 61).then(|| value.to_vec()));
            options = rest;
        }
        Self {
            is_reply: body[0] == 2,
            htype: body[1],
            hlen: body[2],
            xid: u32::from_be_bytes(body[4..8].try_into().unwrap()),
            broadcast: body[10] & 0x80 != 0,
            ciaddr: body[12..16].try_into().unwrap(),
            chaddr: body[28..44].try_into().unwrap(),
            id,
        }
    }
}

fn client(style: ClientId) -> Net {
    let mut net = Net::empty();
    let port =
        PortConfig { guid: Some(Guid::new(u64::from_be_bytes(GUID))), ..PortConfig::default() };
    net.add_on(port, config(|config| config.client_id = style));
    net
}

fn discover(net: &mut Net, request: &Message) -> Message {
    net.forget();
    net.send(0, &frame(BROADCAST, mac_at(&request.chaddr, 0), &request.packet(NOBODY, EVERYONE)));
    let (envelope, payload) = net.wire_one();
    assert_eq!(envelope.grh.unwrap().route.gid.to_string(), "ff12:401b:ffff::ffff:ffff");
    Message::read(&payload[4..])
}

#[test]
fn case_1_a_discover_takes_the_form_of_rfc_4390() {
    let mut net = client(ClientId::default());
    let request = Message::ethernet(net.mac(0), 1);
    let sent = discover(&mut net, &request);
    let (xid, id) = (sent.xid, sent.id.clone().unwrap());
    assert_eq!(
        sent,
        Message { htype: 32, xid, broadcast: true, id: Some(id.clone()), ..Message::default() }
    );
    assert!(id[0] == 0xff && id.ends_with(&GUID), "{id:02x?}");
}

#[test]
fn case_2_every_form_of_offer_reaches_the_client_in_its_own() {
    let mut net = client(ClientId::default());
    let server = Stranger::new(9, 9, 0x99);
    let own_id = [&[1][..], &net.mac(0).octets()].concat();
    let forms = [0, 6, 8].into_iter().flat_map(|hlen| [(hlen, false), (hlen, true)]);
    for (xid, (hlen, echoes)) in (1..).zip(forms) {
        let request = Message { id: Some(own_id.clone()), ..Message::ethernet(net.mac(0), xid) };
        let sent = discover(&mut net, &request);
        let offer =
            Message { is_reply: true, hlen, id: sent.id.clone().filter(|_| echoes), ..sent };
        net.inject(0, &server, &encapsulated(&offer.packet(ip(9), EVERYONE)));
        let expected =
            Message { is_reply: true, id: request.id.clone().filter(|_| echoes), ..request };
        assert_eq!(Message::read(&net.delivered_one(0)[14..]), expected);
    }
}

#[test]
fn case_3_a_renewal_stays_unicast() {
    let mut net = client(ClientId::default());
    net.add(config(|_| ()));
    let server_mac = net.introduce(0, 1);
    let request = Message { ciaddr: ip(0).octets(), ..Message::ethernet(net.mac(0), 3) };
    net.send(0, &frame(server_mac, net.mac(0), &request.packet(ip(0), ip(1))));
    let (envelope, payload) = net.wire_one();
    let sent = Message::read(&payload[4..]);
    assert_eq!(
        (envelope.destination_qpn, sent.htype, sent.broadcast),
        (net.address(1).qpn, 32, false)
    );

    let server = Stranger { lid: net.link(1).port().lid, address: net.address(1) };
    let ack = Message { is_reply: true, id: None, ..sent };
    net.inject(0, &server, &encapsulated(&ack.packet(ip(1), ip(0))));
    let heard = net.delivered_one(0);
    assert_eq!(destination(&heard), net.mac(0));
    assert_eq!(Message::read(&heard[14..]), Message { is_reply: true, ..request });
}

#[test]
fn case_4_reserved_forms_of_id_survive_a_restart() {
    for (style, prefix) in [
        (ClientId::Guid, &[0x20][..]),
        (ClientId::Mellanox, &[0xff, 0, 0, 0, 0, 0, 2, 0, 0, 2, 0xc9, 0]),
    ] {
        let mut net = client(style);
        let (request, before) = (Message::ethernet(net.mac(0), 4), net.address(0));
        assert_eq!(discover(&mut net, &request).id, Some([prefix, &GUID].concat()));
        net.restart(0, config(|config| config.client_id = style));
        net.run(millis(100));
        assert_ne!(net.address(0).qpn, before.qpn);
        assert_eq!(discover(&mut net, &request).id, Some([prefix, &GUID].concat()));
    }
}

#[test]
fn the_ports_id_follows_the_interface_to_a_new_mac() {
    let mut net = client(ClientId::Guid);
    let old = net.mac(0);
    net.link(0).follow_host(&HostFacts { mac: Some(guest(1)), ..HostFacts::default() });
    let ids = [guest(1), old].map(|mac| discover(&mut net, &Message::ethernet(mac, 1)).id.unwrap());
    assert_eq!(ids, [&[][..], &old.octets()].map(|mac| [&[0x20][..], &GUID, mac].concat()));
}

#[test]
fn case_6_an_ethernet_server_tells_two_ipoib_clients_apart() {
    let mut net = Net::of(1);
    let chaddrs = [1, 2].map(|number| {
        let peer = Stranger::new(10 + u16::from(number), number.into(), 0x48);
        let id = Some(vec![0xff, 0, 0, 0, number, 0, 2, 9, 9]);
        let request =
            Message { htype: 32, xid: number.into(), broadcast: true, id, ..Message::default() };
        net.inject(0, &peer, &encapsulated(&request.packet(NOBODY, EVERYONE)));
        let heard = Message::read(&net.delivered_one(0)[14..]);
        assert_eq!((heard.htype, heard.hlen, &heard.id), (1, 6, &request.id));

        let offer = Message { is_reply: true, ..heard.clone() };
        net.send(0, &frame(mac_at(&heard.chaddr, 0), net.mac(0), &offer.packet(ip(0), ip(50))));
        assert_eq!(Message::read(&net.wire_one().1[4..]), Message { is_reply: true, ..request });
        heard.chaddr
    });
    assert_ne!(chaddrs[0], chaddrs[1]);
}

#[test]
fn case_7_boot_firmware_keeps_its_hardware_address() {
    let mut net = Net::of(1);
    let request = Message { broadcast: true, ..Message::ethernet(guest(7), 7) };
    net.inject(0, &Stranger::new(9, 9, 0x99), &encapsulated(&request.packet(NOBODY, EVERYONE)));
    assert_eq!(Message::read(&net.delivered_one(0)[14..]), request);
}

#[test]
fn case_23_guests_have_ids_of_their_own() {
    let mut net = client(ClientId::Guid);
    let ids = [net.mac(0), guest(1), guest(2), guest(1)]
        .map(|mac| discover(&mut net, &Message::ethernet(mac, 1)).id);
    assert!(ids[0] != ids[1] && ids[0] != ids[2] && ids[1] != ids[2]);
    assert_eq!(ids[1], ids[3]);
}

/// Hands `request` from a station of `node` to the fabric, for the MAC `to`.
fn ask(net: &mut Net, node: usize, to: MacAddress, request: &Message, ports: (u16, u16)) {
    let ends = if ports.1 == 67 { (NOBODY, EVERYONE) } else { (ip(node), ip(0)) };
    net.send(node, &frame(to, mac_at(&request.chaddr, 0), &request.between(ends, ports)));
}

/// Node 0 answers all that it has heard, from the last to the first, and like dnsmasq echoes no
/// identifier. Each reply names in `ciaddr` the request that it is for. Returns the requests.
fn serve(net: &mut Net, ports: (u16, u16)) -> Vec<Message> {
    let frames = net.delivered(0);
    let requests: Vec<_> = frames.iter().map(|frame| Message::read(&frame[14..])).collect();
    net.forget();
    for (place, (request, heard)) in requests.iter().zip(&frames).enumerate().rev() {
        assert_eq!((request.htype, request.hlen), (1, 6));
        let ciaddr = (place as u32).to_be_bytes();
        let reply = Message { is_reply: true, id: None, ciaddr, ..request.clone() };
        let (mac, to) = if ports.1 == 67 { (BROADCAST, EVERYONE) } else { (source(heard), ip(99)) };
        net.send(0, &frame(mac, net.mac(0), &reply.between((ip(0), to), ports)));
    }
    requests
}

#[test]
fn guests_of_several_hosts_boot_at_once_with_one_xid_and_each_gets_its_own_answers() {
    let mut net = Net::of(4);
    // The guests are clones, so every host has the same MACs.
    let clients: Vec<_> = (1..4).flat_map(|node| (0..70).map(move |n| (node, guest(n)))).collect();
    let server_mac = [1, 2, 3].map(|node| net.introduce(node, 0))[0];
    let mut identities = None;
    // Firmware, to the DHCP server and the boot server; then iPXE, which adds an identifier.
    for (ports, has_id) in
        [((68, 67), false), ((4011, 4011), false), ((68, 67), true), ((68, 4011), true)]
    {
        let request = |mac: MacAddress| Message {
            id: has_id.then(|| [&[1][..], &mac.octets()].concat()),
            ..Message::ethernet(mac, 7)
        };
        for &(node, mac) in &clients {
            let to = if ports.1 == 67 { BROADCAST } else { server_mac };
            ask(&mut net, node, to, &request(mac), ports);
        }
        let seen: Vec<_> =
            serve(&mut net, ports).into_iter().map(|it| (it.chaddr, it.id)).collect();
        assert_eq!(seen.iter().collect::<HashSet<_>>().len(), clients.len());
        assert_eq!(&seen, identities.get_or_insert_with(|| seen.clone()), "in every exchange");

        let replies = [0, 1, 2, 3].map(|node| net.delivered(node));
        for (place, &(node, mac)) in (0_u32..).zip(&clients) {
            let heard = replies[node].iter().map(|frame| Message::read(&frame[14..]));
            let own: Vec<_> = heard.filter(|reply| mac_at(&reply.chaddr, 0) == mac).collect();
            let ciaddr = place.to_be_bytes();
            assert_eq!(own, [Message { is_reply: true, ciaddr, id: None, ..request(mac) }]);
        }
    }
    assert!((0..4).all(|node| net.link(node).counters().dhcp_requests_forgotten == 0));
}

#[test]
fn firmware_of_400_nodes_gets_its_chaddr_back_however_small_the_table() {
    for limit in [4, Config::default().max_dhcp_transactions] {
        let mut net = Net::empty();
        net.add(config(|config| config.max_dhcp_transactions = limit));
        let requests = (0..400_u16).map(|number| {
            let [high, low] = number.to_be_bytes();
            let mac = MacAddress::new([0, 2, 0xc9, 0, high, low]);
            let request = Message { broadcast: true, ..Message::ethernet(mac, 7) };
            let node = Stranger::new(10 + number, number.into(), 0x48);
            net.inject(0, &node, &encapsulated(&request.packet(NOBODY, EVERYONE)));
            request.chaddr
        });
        let chaddrs: Vec<_> = requests.collect();
        serve(&mut net, (68, 67));
        let offers = net.wire().into_iter().rev().map(|(_, payload)| Message::read(&payload[4..]));
        assert_eq!(offers.map(|offer| offer.chaddr).collect::<Vec<_>>(), chaddrs);
        let forgotten = net.link(0).counters().dhcp_requests_forgotten;
        assert_eq!(forgotten, 400_usize.saturating_sub(limit) as u64);
    }
    assert_eq!(warnings("too many DHCP requests"), 1);
}

#[test]
fn ipoib_clients_with_one_xid_each_hear_only_their_own_reply() {
    let mut net = Net::of(3);
    let requests = [1, 2].map(|node| {
        net.introduce(node, 0);
        let id = Some(vec![0xff, 0, 0, 0, node as u8, 0, 2, 9, 9]);
        (node, Message { htype: 32, xid: 7, broadcast: true, id, ..Message::default() })
    });
    for (node, request) in &requests {
        let client = Stranger { lid: net.link(*node).port().lid, address: net.address(*node) };
        net.inject(0, &client, &encapsulated(&request.packet(NOBODY, EVERYONE)));
    }
    serve(&mut net, (68, 67));
    let replies = net.wire();
    assert_eq!(replies.len(), 2);
    for ((envelope, payload), (node, request)) in replies.iter().rev().zip(requests) {
        assert_eq!(envelope.destination_lid, net.link(node).port().lid);
        let ciaddr = [0, 0, 0, node as u8 - 1];
        assert_eq!(Message::read(&payload[4..]), Message { is_reply: true, ciaddr, ..request });
    }
}
