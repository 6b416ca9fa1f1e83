//! One link takes another's place, and guests move between links.

use std::net::Ipv4Addr;

use ipoib_netstack::DropReason;
use ipoib_netstack::internal::{Heritage, LinkExt};
use proptest::prelude::*;
use serde_json::Value;

use crate::net::*;
use crate::packets::*;

/// As version 1 has it. Never edit it: a later release must still take over from that one.
const VERSION_1: &str = r#"{
    "version": 1,
    "identity": {"mac": "02005e100001", "configured_mac": null, "driver_mac": "0e005e100001",
                 "guid": "0002c903000b6521"},
    "port": {"gid": "fe800000000000000002c903000b6521", "lid": 77, "is_closed": false},
    "partitions": [{"vlan": null, "pkey": 65535, "is_up": true}],
    "stations": [
        {"partition": 0, "mac": null, "link_address": "00000048fe800000000000000002c903000b6521"},
        {"partition": 0, "mac": "525400000007", "is_router": false, "answers": true,
         "link_address": "00000049fe800000000000000002c903000b6521", "answers_only_nobody": false,
         "heard": 1000, "reached": 1000}],
    "addresses": [{"station": 1, "ip": "10.0.0.107", "is_given": false, "is_listed": false, "claimed": 2000}],
    "listeners": [{"station": 1, "group": "239.1.2.3", "is_leased": false, "is_listed": false}],
    "peers": [{"partition": 0, "mac": "06aabbccddee", "lid": 5, "is_used": true,
               "link_address": "80000404fe800000000000000002c90300000099",
               "path": {"lid": 5, "service_level": 0, "rate": 3}}],
    "claims": [{"partition": 0, "mac": "06aabbccddee", "ip": "192.0.2.77"}],
    "sent_groups": [{"partition": 0, "gid": "ff12401bffff0000000000000f010204"}],
    "dhcp": [],
    "added_later": {"by": "another release"}
}"#;

fn succeed(net: &mut Net, node: usize, heritage: &Heritage) {
    net.link(node).stand_by();
    net.link(node).inherit(heritage);
    net.run(millis(100));
    net.link(node).take_duty();
    net.run(millis(100));
}

#[test]
fn a_heritage_of_version_1_is_taken_and_a_later_one_refused() {
    let mut net = Net::of(2);
    succeed(&mut net, 0, &serde_json::from_str(VERSION_1).unwrap());
    let macs: Vec<_> = net.link(0).stations().map(|it| it.mac.to_string()).collect();
    assert_eq!(macs, ["02:00:5e:10:00:01", "52:54:00:00:00:07"]);
    let peer = net.link(0).peers().next().unwrap();
    assert_eq!((peer.mac.to_string(), peer.address.qpn.get()), ("06:aa:bb:cc:dd:ee".into(), 0x404));
    assert!(
        net.link(0).addresses().any(|it| (it.mac, it.ip) == (peer.mac, [192, 0, 2, 77].into()))
    );
    let announcement = net.delivered_one(1);
    assert_eq!(announcement, arp_request(source(&announcement), ip(106), ip(106)));
    assert!(net.group_reaches(1, "239.1.2.3", 0));

    let later = VERSION_1.replace(r#""version": 1"#, r#""version": 2"#);
    assert!(serde_json::from_str::<Heritage>(&later).is_err());
}

#[test]
fn a_link_that_never_came_up_passes_on_its_peers_with_their_addresses() {
    let mut net = Net::of(2);
    net.fabric.set_cable(net.id(0), false);
    net.run(seconds(1));
    succeed(&mut net, 0, &serde_json::from_str(VERSION_1).unwrap());
    let heritage = net.link(0).heritage();
    succeed(&mut net, 1, &heritage);
    let holder = net.link(1).addresses().find(|it| it.ip == Ipv4Addr::new(192, 0, 2, 77));
    assert_eq!(holder.unwrap().mac.to_string(), "06:aa:bb:cc:dd:ee");
}

#[test]
fn each_packet_is_delivered_once_while_two_links_overlap() {
    let mut net = Net::of(2);
    let (peer, host) = (net.introduce(0, 1), net.introduce(1, 0));
    let new = net.add_beside(0, config(|_| ()));
    net.link(new).stand_by();
    let heritage = net.link(0).heritage();
    net.link(new).inherit(&heritage);
    net.run(millis(100));
    assert!(net.link(new).is_prepared() && net.wire().iter().all(|(_, it)| it[..2] != [8, 6]));
    assert!(net.group_reaches(1, "224.0.0.1", 0) && net.delivered(new).is_empty());

    net.link(0).stand_by();
    assert!(net.reaches(1, host, 0), "a straggler");
    net.link(new).take_duty();
    net.run(millis(100));
    net.forget();
    assert!(net.group_reaches(1, "224.0.0.1", new) && net.delivered(0).is_empty());
    assert!(net.dropped(0, DropReason::StandingBy) > 0);
    assert!(net.reaches(new, peer, 1) && net.reaches(1, host, new), "under the same MACs");

    // The successor fails.
    net.nodes.pop();
    net.link(0).take_duty();
    net.run(millis(100));
    assert!(net.reaches(1, host, 0));
    net.assert_all_slots_are_back();
}

#[test]
fn a_guests_former_host_names_its_address_and_the_guest_must_confirm_that() {
    let mut net = Net::of(3);
    net.send(0, &arp_request(guest(7), ip(107), ip(2)));
    net.send(0, &report(guest(7), "239.1.2.3", true));
    net.run(seconds(5));
    net.forget();
    let mac = guest(7).octets();
    let rarp =
        [&[0xff; 6][..], &mac, &[0x80, 0x35, 0, 1, 8, 0, 6, 4, 0, 3], &mac, &[0; 4], &mac, &[0; 4]];
    net.send(1, &rarp.concat());

    // IPoIB's header and ARP take 60 bytes, and the operation is at 10.
    let exchange = net.inquiries();
    let exchange: Vec<_> = exchange.iter().map(|(_, it)| (it[11], &it[60..])).collect();
    let about = |counts: &[u8], list: &[u8]| [b"move\x01", counts, &mac, &mac, list].concat();
    let address = [ip(107), [239, 1, 2, 3].into()].map(|ip| ip.to_ipv6_mapped().octets()).concat();
    assert_eq!(exchange, [(24, &about(&[0; 3], &[])[..]), (25, &about(&[0, 2, 0], &address))]);
    assert!(net.delivered(2).is_empty());

    let question = net.made_up(1).into_iter().find(|frame| destination(frame) == guest(7));
    net.send(1, &arp_reply(guest(7), ip(107), source(&question.unwrap()), ASKER));
    let announcement = net.delivered_one(2);
    assert_eq!(announcement, arp_request(source(&announcement), ip(107), ip(107)));
    assert!(net.reaches(2, source(&announcement), 1));
    assert!(net.group_reaches(2, "239.1.2.3", 1));
}

#[test]
fn after_an_outage_a_guest_is_asked_first_and_in_the_way_that_it_last_answered() {
    let mut net = Net::of(2);
    let only_nobody = VERSION_1.replace(r#"nobody": false"#, r#"nobody": true"#);
    net.link(0).stand_by();
    for heritage in [VERSION_1, &only_nobody] {
        net.link(0).inherit(&serde_json::from_str(heritage).unwrap());
    }
    net.link(0).take_duty();
    net.link(0).doubt_addresses();
    net.run(seconds(2));
    assert!(net.delivered(1).is_empty());
    let questions = net.made_up(0);
    assert!(questions.iter().any(|it| destination(it) == guest(7) && it[28..32] == [0; 4]));
}

/// Every number, flag and text in it.
fn leaves(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

proptest! {
    #[test]
    fn no_heritage_harms_the_link(changes: Vec<(prop::sample::Index, u32)>, is_hint: bool) {
        let mut heritage: Value = serde_json::from_str(VERSION_1).unwrap();
        for (place, number) in changes.into_iter().take(6) {
            let mut leaves = leaves(&mut heritage);
            let leaf = leaves.swap_remove(place.index(leaves.len()));
            *leaf = match &*leaf {
                Value::Bool(flag) => (!flag).into(),
                Value::String(text) => ["0", "f", "3", "6"][number as usize % 4].repeat(text.len()).into(),
                _ => (number >> (number % 32)).into(),
            };
        }
        if let Ok(heritage) = serde_json::from_value(heritage) {
            let mut net = Net::of(2);
            if is_hint { net.link(0).recall(&heritage) } else { succeed(&mut net, 0, &heritage) }
            net.assert_all_slots_are_back();
            let peer = net.introduce(0, 1);
            prop_assert!(net.reaches(0, peer, 1));
        }
    }
}
