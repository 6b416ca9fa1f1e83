//! Network boot: firmware's forms, PXE's port, equal xids, and clients beyond a relay agent.

use ipoib_netstack::internal::wire::dhcp::is_dhcp;

use super::*;

const GUID: &str = "0002c903000b6521";

#[test]
fn clones_on_two_ports_do_not_take_each_others_replies() {
    let mut ports =
        [1, 2].map(|guid| Driver { link: Crossing { guid: Guid::new(guid), ..LINK }, ..driver() });
    // Neither has heard the other's request.
    let sent = ports.each_mut().map(|port| port.send(&discover()).0);
    for (own, port) in ports.iter_mut().enumerate() {
        let heard = sent.each_ref().map(|request| port.receive(&offer().answering(request)));
        assert_eq!(heard[own], offer().answering(&discover()).ethernet(MAC).flag(false));
        assert_ne!(heard[1 - own].chaddr(), MAC);
    }
}

#[test]
fn an_xid_that_another_client_has_on_the_fabric_is_avoided() {
    let mut driver = driver();
    let rival = Message::recorded("networkd-discover").answering(&discover().masked());
    driver.receive(&rival);
    let [web, db] = [&b"\0web"[..], b"\0db"].map(|id| driver.send(&discover().id(id)).0);
    assert_eq!([rival.xid(), web.xid(), db.xid()].iter().collect::<HashSet<_>>().len(), 3);
    assert_eq!(driver.send(&discover().id(b"\0web")).0, web, "retransmitted");
    assert_eq!(driver.receive(&offer().answering(&db).id(&db.client_id())).client_id(), b"\0db");
}

#[test]
fn the_second_choice_of_xid_does_not_depend_on_what_others_have_sent() {
    let [quiet, busy] = [&[][..], &[b"\0db", b"\0mx"]].map(|others| {
        let mut driver = driver();
        driver.send(&discover());
        others.iter().for_each(|&id| _ = driver.send(&discover().id(id)));
        driver.send(&discover().id(b"\0web")).0
    });
    assert_ne!(quiet.xid(), discover().masked().xid());
    assert_eq!(quiet, busy);
}

#[test]
fn bootp_clients_keep_even_equal_xids_and_are_told_apart_by_chaddr() {
    let (mut driver, request) = (driver(), discover().with(264, &[0; 4]));
    let sent = [1, 2].map(|number| (driver.send_from_guest(&request, guest(number)), number));
    for (sent, number) in sent {
        assert_eq!(sent.xid(), request.xid());
        let reply = sent.with(28, &[2]).ports(67, 68);
        assert_eq!(driver.receive(&reply), reply.ethernet(guest(number)).flag(false));
    }
}

#[test]
fn a_replay_keeps_even_equal_xids() {
    let mut driver = replay();
    for number in 1..=3 {
        assert_eq!(driver.send_from_guest(&discover(), guest(number)).xid(), discover().xid());
    }
}

#[test]
fn a_client_on_a_port_of_its_own_choice_keeps_its_xid() {
    let request = discover().ports(40_000, 67);
    assert_eq!(driver().send(&request).0.xid(), request.xid());
}

#[test]
fn firmware_with_only_its_guid_shows_that_as_its_identifier() {
    let mut driver = driver();
    let (request, id) =
        (discover().hardware(32, &hex(GUID)).flag(true), hex(&format!("20 {GUID}")));
    let seen = driver.receive(&request);
    assert_eq!(seen.chaddr().to_string(), "f6:61:4e:74:6f:e4", "FNV-1a of the GUID, by Python");
    assert_eq!(seen, request.ethernet(seen.chaddr()).id(&id));

    let expected = offer().answering(&request).hardware(32, &hex(GUID));
    for echoed in [&id[..], &[]] {
        let (reply, is_broadcast) = driver.send(&expected.ethernet(seen.chaddr()).id(echoed));
        assert_eq!((reply.trimmed(), is_broadcast), (expected.trimmed(), true));
    }
    let with_id = request.id(&hex(NETWORKD_ID));
    assert_eq!(driver.receive(&with_id).client_id(), hex(NETWORKD_ID), "its own comes first");
}

#[test]
fn overheard_replies_to_firmware_with_equal_xids_keep_their_clients() {
    let mut driver = replay();
    let guids = [[1; 8], [2; 8]];
    let seen = guids.map(|guid| driver.receive(&discover().hardware(32, &guid)).chaddr());
    let reply = offer().answering(&discover());
    assert_eq!(guids.map(|guid| driver.receive(&reply.hardware(32, &guid)).chaddr()), seen);
}

#[test]
fn pxes_port_counts_only_between_the_ports_that_firmware_uses() {
    for (from, to, expected) in [
        (68, 4011, true),
        (4011, 4011, true),
        (4011, 68, true),
        (40_000, 4011, false),
        (4011, 40_000, false),
    ] {
        assert_eq!(is_dhcp(&discover().ports(from, to).0[20..]), expected, "{from} to {to}");
        assert!(!is_dhcp(&discover().ports(from, to).with(264, &[0]).0[20..]), "without a cookie");
    }
}

#[test]
fn a_boot_servers_reply_stays_unicast_though_it_has_no_ciaddr() {
    for port in [68, 4011] {
        let mut driver = driver();
        let request = discover().hardware(32, &hex(GUID)).ports(port, 4011).ciaddr().unicast();
        let seen = driver.receive(&request);
        let reply = offer().answering(&request).ports(4011, port).unicast().flag(false);
        let expected = (reply.hardware(32, &hex(GUID)), false);
        assert_eq!(driver.send(&reply.ethernet(seen.chaddr())), expected);

        let for_ipxe = reply.ethernet(guest(7));
        assert_eq!(driver.send(&for_ipxe), (for_ipxe, false), "even if the request is forgotten");
    }
}

#[test]
fn a_client_beyond_a_router_renews_under_the_identity_that_its_relay_showed() {
    let renewal = discover().with(270, &[3]).ciaddr().with(16, &[10, 0, 0, 1]);
    for client in [renewal.ethernet(guest(7)), renewal.infiniband().id(b"\0far")] {
        let (mut driver, routed) = (Driver::new(ClientId::Guid), client.with(8, &[63]));
        assert_eq!(driver.send(&routed), (routed.clone(), false));
        let reply = routed.with(28, &[2]).with(270, &[5]).ports(67, 68).unicast();
        assert_eq!(driver.receive_at(&reply, &Arrival { station: Some(MAC), ..BROADCAST }), reply);
    }
    let on_this_link = renewal.ethernet(guest(7)).with(8, &[64]);
    assert_eq!(driver().send(&on_this_link).0.client_id()[0], 0xff);
}
