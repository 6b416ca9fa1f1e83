use ipoib_netstack::DropReason;
use ipoib_netstack::internal::translate::ip::{self, IpPacket, Kind};
use ipoib_netstack::internal::wire::ethernet::ether_type::{ARP, IPV4, IPV6};

use crate::support::*;

fn inspect(packet: &[u8]) -> Result<IpPacket, DropReason> {
    ip::inspect(if packet[0] >> 4 == 6 { IPV6 } else { IPV4 }, packet)
}

#[test]
fn packets_are_sorted_and_their_padding_is_left_out() {
    for (kind, names) in [
        (Kind::Plain, &["ipoib-ping", "tso4", "uso6", "tso6-routed", "fragmented-1"][..]),
        (Kind::Discovery, &["ethernet-rs", "ipoib-ns", "ipoib-na", "ethernet-redirect"]),
        (Kind::Dhcp, &["dhclient-discover", "dnsmasq-offer"]),
        (Kind::Membership, &["igmp1-report", "igmp3-query", "mld1-done", "mld2-report"]),
    ] {
        for name in names {
            let packet = recorded(name);
            let found = inspect(&[&packet[..], &[0; 18]].concat()).unwrap();
            assert_eq!((found.kind, found.len), (kind, packet.len()), "{name}");
            assert_eq!(inspect(&packet[..packet.len() - 1]), Err(DropReason::Truncated), "{name}");
        }
    }
    let ping = inspect(&recorded("ipoib-ping")).unwrap();
    assert_eq!((ping.source, ping.destination), ([10, 0, 0, 2].into(), [10, 0, 0, 1].into()));
}

#[test]
fn fragments_are_plain_whatever_they_hold() {
    let first = changed(&recorded("dhclient-discover"), 6, &[0x20]);
    assert_eq!(inspect(&first).unwrap().kind, Kind::Plain);
    let mut solicitation = changed(&recorded("ethernet-ns"), 4, &[0, 40, 44]);
    solicitation.splice(40..40, hex("3a00 0001 00000007"));
    assert_eq!(inspect(&solicitation).unwrap().kind, Kind::Plain);
}

#[test]
fn other_traffic_to_a_dhcp_port_is_plain() {
    assert_eq!(inspect(&changed(&recorded("uso4"), 22, &[0, 67])).unwrap().kind, Kind::Plain);
    let odd_port = changed(&recorded("dhclient-discover"), 20, &[9, 9]);
    assert_eq!(inspect(&odd_port).unwrap().kind, Kind::Dhcp);
}

#[test]
fn a_length_of_zero_means_the_whole_slice_only_before_segmentation() {
    let unsegmented = changed(&recorded("tso4"), 2, &[0, 0]);
    assert_eq!(inspect(&unsegmented).unwrap().len, unsegmented.len());
    assert_eq!(inspect(&changed(&recorded("uso4"), 2, &[0, 0])), Err(DropReason::MalformedIp));
    let mut big = changed(&recorded("tso6-cwr-options"), 4, &[0, 0]);
    big.resize(80_000, 0);
    assert_eq!(inspect(&big).unwrap().len, 80_000);
}

#[test]
fn bad_headers_are_named() {
    let ping = recorded("ipoib-ping");
    assert_eq!(ip::inspect(ARP, &ping), Err(DropReason::NotIp));
    assert_eq!(ip::inspect(IPV6, &ping), Err(DropReason::MalformedIp));
    assert_eq!(inspect(&changed(&ping, 0, &[0x44])), Err(DropReason::MalformedIp));
    assert_eq!(inspect(&changed(&ping, 2, &[0, 19])), Err(DropReason::MalformedIp));
    let overlong_extension = changed(&recorded("mld1-done"), 41, &[9]);
    assert_eq!(inspect(&overlong_extension), Err(DropReason::MalformedIp));
}
