use ipoib_netstack::DropReason;
use ipoib_netstack::internal::translate::nd::{self, Discovery, Message, Role};

use crate::support::*;

fn to_infiniband(packet: &[u8]) -> Result<Vec<u8>, DropReason> {
    in_slot(packet, |slot, len| nd::to_infiniband(slot, len, |_, _| Some(lab_address(1))))
}

#[test]
fn linuxs_ipoib_messages_cross_and_come_back_byte_for_byte() {
    for (name, role, node, kind) in
        [("ipoib-ns", Role::Source, 1, 1), ("ipoib-na", Role::Target, 0, 2)]
    {
        let original = recorded(name);
        let ethernet = in_slot(&original, |slot, len| {
            nd::to_ethernet(slot, len, |found, address| {
                ((found, address) == (role, lab_address(node))).then_some(MAC)
            })
        });
        let expected = resealed([&original[..64], &[kind, 1], &MAC.octets()].concat());
        assert_eq!(ethernet.unwrap(), expected);
        let back = in_slot(&expected, |slot, len| {
            nd::to_infiniband(slot, len, |found, mac| {
                ((found, mac) == (role, MAC)).then_some(lab_address(node))
            })
        });
        assert_eq!(back.unwrap(), original);
    }
}

#[test]
fn each_message_is_summarised() {
    let advertisement = changed(&recorded("ethernet-rs"), 40, &[134]);
    for (packet, message, target, is_router) in [
        (recorded("ethernet-rs"), Message::RouterSolicitation, "", None),
        (advertisement, Message::RouterAdvertisement, "", Some(true)),
        (recorded("ipoib-ns"), Message::NeighborSolicitation, "fd00::1", None),
        (recorded("ipoib-na"), Message::NeighborAdvertisement, "fd00::1", Some(false)),
        (
            recorded("ethernet-unsolicited-na"),
            Message::NeighborAdvertisement,
            "fd00::7",
            Some(true),
        ),
        (recorded("ethernet-redirect"), Message::Redirect, "fd00::3", Some(true)),
    ] {
        let expected = Discovery { message, target: target.parse().ok(), is_router };
        assert_eq!(nd::summary(&packet), Ok(expected));
    }
    assert_eq!(nd::ethernet_addresses(&recorded("ethernet-ns")), Ok([Some(MAC), None]));
    assert_eq!(nd::infiniband_addresses(&recorded("ipoib-na")), Ok([None, Some(lab_address(0))]));
}

#[test]
fn other_options_keep_their_bytes_and_their_order() {
    let nonce_only = recorded("ipoib-dad");
    assert_eq!(to_infiniband(&nonce_only).unwrap(), nonce_only);

    let advertisement = |address: &[u8]| {
        let fixed = hex("8600 0000 4000 0708 00000000 00000000  0501 0000 000007fc");
        let prefix = hex("0304 40c0 00015180 00003840 00000000 fd000000000000000000000000000000");
        resealed([&recorded("ethernet-rs")[..40], &fixed, address, &prefix].concat())
    };
    let ethernet = advertisement(&hex("0101 02005e100001"));
    assert_eq!(to_infiniband(&ethernet).unwrap(), advertisement(&recorded("ipoib-ns")[64..]));
    let removed = in_slot(&ethernet, |slot, len| nd::to_infiniband(slot, len, |_, _| None));
    assert_eq!(removed.unwrap(), advertisement(&[]));
}

#[test]
fn a_full_redirect_gives_up_the_end_of_its_quote() {
    let redirect = recorded("ethernet-redirect");
    let address = [&[2, 3, 0, 0], &lab_address(1).octets()[..]].concat();
    let expected = [&redirect[..80], &address, &[4, 147], &redirect[90..1264]].concat();
    assert_eq!(expected.len(), 1280);
    assert_eq!(to_infiniband(&redirect).unwrap(), resealed(expected));
}

#[test]
fn a_bad_checksum_stays_bad() {
    let damaged = changed(&recorded("ethernet-ns"), 42, &[0x12, 0x34]);
    let out = to_infiniband(&damaged).unwrap();
    assert_ne!(sums(&out)[1], 0xffff);
    assert_eq!(sums(&out), sums(&damaged));
}

#[test]
fn a_refused_message_reaches_no_callback_and_is_not_changed() {
    let solicitation = recorded("ethernet-ns");
    let with = |tail: &[u8]| resealed([&solicitation, tail].concat());
    for (mut packet, reason) in [
        (with(&hex("0e00 000000000000")), DropReason::MalformedNd),
        (with(&hex("0e02 000000000000")), DropReason::MalformedNd),
        (with(&hex("0e")), DropReason::MalformedNd),
        (with(&solicitation[64..].repeat(8)), DropReason::MalformedNd),
        (resealed(solicitation[..60].to_vec()), DropReason::MalformedNd),
        (recorded("ipoib-ns"), DropReason::MalformedNd),
        (solicitation.clone(), DropReason::TooBig),
    ] {
        let before = packet.clone();
        let result = nd::to_infiniband(&mut packet, before.len(), |_, _| panic!("called"));
        assert_eq!((result, packet), (Err(reason), before));
    }
}
