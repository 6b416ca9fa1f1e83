//! Ethernet, ARP, the offload header, MADs and the GRH. Field values are as tshark decodes them.

use ipoib_netstack::adapter::{GlobalRoute, MAD_LEN, Path};
use ipoib_netstack::internal::translate::checksum;
use ipoib_netstack::internal::wire::arp::{self, Arp};
use ipoib_netstack::internal::wire::datagram::Grh;
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::mad::{Mad, Method, PathRecord, Record, Status, mask};
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::{DropReason, Gid, Lid, LinkAddress, MacAddress, Mtu, PKey, QKey};

use crate::support::*;

#[test]
fn linuxs_ethernet_arp_request() {
    let frame = recorded("ethernet-arp-frame");
    let header = EthernetHeader {
        destination: MacAddress::BROADCAST,
        source: MAC,
        vlan: None,
        ether_type: ether_type::ARP,
    };
    let request = Arp {
        operation: arp::REQUEST,
        sender: MAC,
        sender_ip: [10, 0, 0, 1].into(),
        target: MacAddress::default(),
        target_ip: [10, 0, 0, 2].into(),
    };
    assert_eq!(EthernetHeader::parse(&frame), Ok((header, 14)));
    assert_eq!(Arp::parse(&[&frame[14..], &[0; 18]].concat()), Ok(request));
    let ours = emitted(|slot| {
        header.emit(slot);
        14 + request.emit(&mut slot[14..])
    });
    assert_eq!(ours, frame);
}

#[test]
fn linuxs_ipoib_arp_reply() {
    let reply = Arp {
        operation: arp::REPLY,
        sender: lab_address(0),
        sender_ip: [10, 0, 0, 1].into(),
        target: lab_address(1),
        target_ip: [10, 0, 0, 2].into(),
    };
    assert_eq!(Arp::parse(&recorded("ipoib-arp-reply")), Ok(reply));
    assert_eq!(emitted(|slot| reply.emit(slot)), recorded("ipoib-arp-reply"));
    assert_eq!(reply.emit(&mut [0; 55]), 0);
}

#[test]
fn arp_for_another_link_or_protocol_is_refused() {
    let request = recorded("ipoib-arp-request");
    let parse = |bytes: &[u8]| Arp::<LinkAddress>::parse(bytes).err();
    assert_eq!(parse(&request[..55]), Some(DropReason::Truncated));
    for (offset, value) in [(1, 1), (2, 0x86), (4, 6), (5, 2)] {
        assert_eq!(parse(&changed(&request, offset, &[value])), Some(DropReason::MalformedArp));
    }
    assert_eq!(Arp::<MacAddress>::parse(&request), Err(DropReason::MalformedArp));
}

#[test]
fn a_tag_gives_its_id_and_a_priority_tag_gives_none() {
    let frame = hex("ffffffffffff 02005e100001 8100 a07b 86dd");
    let (header, len) = EthernetHeader::parse(&frame).unwrap();
    assert_eq!((header.vlan, header.ether_type, len), (Some(123), ether_type::IPV6, 18));
    let ours = emitted(|slot| {
        header.emit(slot);
        header.header_len()
    });
    assert_eq!(ours, changed(&frame, 14, &[0]));

    let (header, len) = EthernetHeader::parse(&changed(&frame, 15, &[0])).unwrap();
    assert_eq!((header.vlan, len), (None, 18));
    assert_eq!(EthernetHeader::parse(&frame[..17]), Err(DropReason::Truncated));
}

#[test]
#[cfg(target_endian = "little")]
fn the_offload_header_is_in_host_order() {
    let bytes = hex("01 81 4200 c807 2200 1000");
    let offload = Offload::parse(&bytes).unwrap();
    assert!(offload.needs_checksum());
    assert_eq!(offload.segmentation(), Offload::GSO_TCPV4);
    let Offload { hdr_len, gso_size, csum_start, csum_offset, .. } = offload;
    assert_eq!([hdr_len, gso_size, csum_start, csum_offset], [66, 1992, 34, 16]);
    assert_eq!(offload.octets()[..], bytes);
    assert_eq!(Offload::parse(&bytes[..9]), Err(DropReason::MalformedOffload));
}

#[test]
fn sums_match_rfc_1071_and_do_not_overflow() {
    assert_eq!(checksum::sum(&hex("0001 f203 f4f5 f6f7")), 0xddf2);
    let large = vec![0xfe; 600_001];
    assert_eq!(checksum::sum(&large), plain_sum(&large));
}

fn recorded_mad(name: &str) -> [u8; MAD_LEN] {
    recorded(name).try_into().unwrap()
}

#[test]
fn a_path_query_is_linuxs_byte_for_byte() {
    let mut path = Path::default();
    path.route.gid = lab_address(0).gid;
    let query = Mad {
        method: Method::Get,
        status: Status::OK,
        transaction: 0x7_3690_b33f,
        mask: mask::PATH,
        record: Record::Path(PathRecord {
            path,
            source_gid: lab_address(1).gid,
            pkey: PKey::DEFAULT,
            ..PathRecord::default()
        }),
    };
    assert_eq!(query.emit(), recorded_mad("mad-path-get"));
}

#[test]
fn opensms_path_record() {
    let answer = Mad::parse(&recorded_mad("mad-path-answer")).unwrap();
    assert_eq!((answer.method, answer.transaction), (Method::GetResponse, 0x7_3690_b33f));
    let Record::Path(record) = answer.record else { panic!("{answer:?}") };
    assert_eq!((record.path.lid, record.source_lid), (Lid::new(1), Lid::new(2)));
    assert_eq!((record.path.route.gid, record.path.is_global), (lab_address(0).gid, false));
    assert_eq!((record.mtu, record.path.rate.code()), (Some(Mtu::BYTES_4096), 7));
}

#[test]
fn opensms_member_record() {
    let answer = Mad::parse(&recorded_mad("mad-join-answer")).unwrap();
    assert_eq!((answer.status, answer.mask), (Status::OK, mask::JOIN_OR_CREATE));
    let Record::Member(record) = answer.record else { panic!("{answer:?}") };
    assert_eq!(record.path.route.gid.to_string(), "ff12:401b:ffff::16");
    assert_eq!((record.port_gid, record.join_state), (lab_address(0).gid, 8));
    assert_eq!((record.path.lid, record.qkey), (Lid::new(0xc009), QKey::new(0x0b1b)));
    assert_eq!((record.mtu, record.path.rate.code()), (Some(Mtu::BYTES_2048), 3));
}

/// Neither mask has the scope or the packet lifetime, so the SA reads neither.
#[test]
fn a_join_and_a_leave_are_linuxs_but_for_scope_and_lifetime() {
    for (name, method, mask) in [
        ("mad-join", Method::Set, mask::JOIN_OR_CREATE),
        ("mad-leave", Method::Delete, mask::LEAVE),
    ] {
        let mut bytes = recorded_mad(name);
        let mad = Mad::parse(&bytes).unwrap();
        assert_eq!((mad.method, mad.mask), (method, mask));
        bytes[56 + 43] = 0;
        bytes[56 + 48] |= 0x20;
        assert_eq!(mad.emit(), bytes);
    }
}

#[test]
fn other_classes_methods_and_attributes_are_not_parsed() {
    for (offset, value) in [(0, 2), (1, 0x07), (2, 1), (3, 0x12), (17, 0x01)] {
        let bytes = changed(&recorded("mad-leave-answer"), offset, &[value]);
        assert_eq!(Mad::parse(bytes.first_chunk().unwrap()), None);
    }
}

#[test]
fn the_grh_of_an_arp_request() {
    let bytes = recorded("arp-request-grh");
    let grh = Grh::parse(bytes.first_chunk().unwrap());
    assert_eq!((grh.source, grh.route.gid), (lab_address(1).gid, Gid::broadcast(PKey::DEFAULT)));
    assert_eq!(grh.emit(4 + 56)[..], bytes);
    assert_eq!(grh.emit(4 + 53)[..], bytes, "the length counts padding");

    let marked = changed(&bytes, 0, &hex("6ab12345 0054 1b 40"));
    let grh = Grh::parse(marked.first_chunk().unwrap());
    let GlobalRoute { traffic_class, flow_label, hop_limit, .. } = grh.route;
    assert_eq!((traffic_class, flow_label, hop_limit), (0xab, 0x12345, 64));
    assert_eq!(grh.emit(60)[..], marked);
}
