use std::net::Ipv6Addr;

use ipoib_netstack::internal::translate::icmp;

use crate::support::*;

fn address(text: &str) -> Ipv6Addr {
    text.parse().unwrap()
}

fn too_big(offender: &[u8], mtu: usize) -> Option<Vec<u8>> {
    let mut slot = [POISON; 2044];
    icmp::too_big(&mut slot, offender, mtu).map(|len| slot[..len].to_vec())
}

#[test]
fn solicitations_and_advertisements_are_linuxs() {
    let solicit = |source, target| {
        let (source, target) = (address(source), address(target));
        let group = icmp::solicited_node(target);
        emitted(|slot| icmp::neighbor_solicitation(slot, source, group, target, MAC))
    };
    assert_eq!(solicit("fd00::1", "fd00::2"), recorded("ethernet-ns"));
    assert_eq!(solicit("::", "fd00::1"), resealed(recorded("ipoib-dad")[..64].to_vec()));
    assert_eq!(
        icmp::solicited_node(address("4037::01:800:200e:8c6c")),
        address("ff02::1:ff0e:8c6c")
    );

    let advertise = |is_router| {
        emitted(|slot| icmp::unsolicited_advertisement(slot, address("fd00::7"), MAC, is_router))
    };
    let linux = recorded("ethernet-unsolicited-na");
    assert_eq!(advertise(true), linux);
    assert_eq!(advertise(false), resealed(changed(&linux, 44, &[0x20])));
}

#[test]
fn fragmentation_needed_is_linuxs_but_from_the_destination() {
    let linux = recorded("fragmentation-needed");
    let mut offender = linux[28..].to_vec();
    offender.resize(628, 0);
    let ours = too_big(&offender, 130).unwrap();
    assert_eq!(ours[20..], linux[20..]);
    assert_eq!(ours[12..20], [10, 1, 0, 2, 10, 0, 0, 2]);
    assert_sealed(&ours);
}

#[test]
fn packet_too_big_fills_the_minimum_mtu() {
    let mut offender = recorded("uso6");
    offender.resize(2045, 7);
    let offender = resealed(offender);
    let head = hex("60000000 0000 3a40 fd000000000000000000000000000002
                    fd000000000000000000000000000001 0200 0000 000007fc");
    assert_eq!(too_big(&offender, 2044), Some(resealed([&head, &offender[..1232]].concat())));

    let about_a_group = too_big(&changed(&offender, 24, &[0xff, 0x05]), 2044).unwrap();
    assert_eq!(about_a_group[8..10], [0xfe, 0x80]);
    assert_sealed(&about_a_group);
}

#[test]
fn no_error_is_sent_where_the_rfcs_forbid_one() {
    let (v4, v6) = (recorded("uso4"), recorded("uso6"));
    for (offender, why) in [
        (recorded("fragmentation-needed"), "about an error"),
        (too_big(&v6, 100).unwrap(), "about an ICMPv6 error"),
        (recorded("ethernet-redirect"), "about a redirect"),
        (recorded("fragmented-1"), "about a later fragment"),
        (changed(&v4, 16, &[239, 1, 2, 3]), "to a group"),
        (changed(&v4, 16, &[255; 4]), "to everyone"),
        (changed(&v4, 12, &[0; 4]), "from nobody"),
        (changed(&v6, 8, &[0; 16]), "from nobody in IPv6"),
        (changed(&v6, 8, &[0xff]), "from a group"),
    ] {
        assert_eq!(too_big(&offender, 100), None, "{why}");
    }
    assert!(too_big(&recorded("ipoib-ping"), 68).is_some());
    assert!(too_big(&recorded("fragmented-0"), 68).is_some());
    assert_eq!(icmp::too_big(&mut [0; 55], &v4, 100), None);
}
