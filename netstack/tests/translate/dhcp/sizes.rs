//! A longer identifier, and the 576 bytes that every server and client must take (RFC 2131 §2).

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const FILE: usize = 136;
const SNAME: usize = 72;

/// A DISCOVER whose other options have these codes and lengths.
fn request(options: &[(u8, u8)]) -> Message {
    let option =
        |&(code, len): &(u8, u8)| format!("{code:02x} {len:02x} {}", "ab".repeat(len.into()));
    let options: Vec<_> = options.iter().map(option).collect();
    discover().options(&format!("350101 {} ff", options.join(" ")))
}

/// Each option's value, with its parts joined as RFC 3396 says.
fn values(Message(packet): &Message) -> BTreeMap<u8, Vec<u8>> {
    let mut values = BTreeMap::<_, Vec<u8>>::new();
    for (bit, start, end) in [(0, Message::OPTIONS, packet.len()), (1, FILE, 264), (2, SNAME, FILE)]
    {
        if values.get(&52).map_or(0, |value| value[0]) & bit != bit {
            continue;
        }
        let mut rest = &packet[start..end];
        while rest[0] != 255 {
            let len = if rest[0] == 0 { 1 } else { 2 + usize::from(rest[1]) };
            if rest[0] != 0 {
                values.entry(rest[0]).or_default().extend(&rest[2..len]);
            }
            rest = &rest[len..];
        }
    }
    values
}

/// Sends it, and checks that only the identifier is new. Also returns the value of option 52.
#[track_caller]
fn sent(request: &Message) -> (Message, Option<u8>) {
    let (out, _) = driver().send(request);
    assert_sealed(&out.0);
    let (mut before, mut after) = (values(request), values(&out));
    before.remove(&52);
    let overload = after.remove(&52).map(|value| value[0]);
    assert_eq!(after.remove(&61), Some(hex(DEFAULT_ID)));
    assert_eq!(before, after);
    (out, overload)
}

#[test]
fn padding_makes_room_wherever_it_lies() {
    let padding = "00".repeat(304);
    for options in [
        format!("350101 ff {padding}"),
        format!("350101 {padding} ff"),
        format!("{padding} 350101 ff"),
    ] {
        let (out, overload) = sent(&discover().options(&options));
        assert_eq!((out.0.len(), overload), (576, None));
    }
}

#[test]
fn a_full_request_moves_other_options_into_an_empty_field() {
    for last in 0..=34 {
        let full = request(&[(60, 32), (43, 226), (50, 4), (55, last)]);
        let (out, overload) = sent(&full);
        assert_eq!(out.0.len(), (full.0.len() + 19).min(576));
        assert_eq!(overload, (full.0.len() + 19 > 576).then_some(1));
        assert_eq!(out.client_id(), hex(DEFAULT_ID), "where every server looks");
    }
}

#[test]
fn a_field_with_a_name_is_left_alone_and_one_with_options_is_added_to() {
    let full = request(&[(60, 32), (43, 226), (55, 40)]);
    let (out, overload) = sent(&full.with(FILE, b"pxelinux.0"));
    assert_eq!(
        (out.0.len(), overload, &out.0[FILE..FILE + 11]),
        (576, Some(2), &b"pxelinux.0\0"[..])
    );

    let overloaded = request(&[(52, 1), (60, 32), (43, 226), (55, 37)]).with(273, &[1]);
    let (out, overload) = sent(&overloaded.with(FILE, &hex("0c01 68 ff")));
    assert_eq!((out.0.len(), overload), (576, Some(1)));
}

#[test]
fn the_identifier_moves_only_if_nothing_else_can_and_split_options_never_do() {
    for options in [&[(43, 150), (77, 147)][..], &[(43, 30), (43, 235), (43, 30)]] {
        let (out, overload) = sent(&request(options));
        assert_eq!((out.0.len(), overload, out.0[FILE]), (576, Some(1), 61));
    }
}

#[test]
fn a_request_grows_past_576_bytes_if_there_is_no_other_way_or_it_was_longer_already() {
    let named = request(&[(60, 32), (43, 226), (55, 40)]).with(FILE, b"a").with(SNAME, b"b");
    for request in [named, request(&[(60, 32), (43, 255), (55, 40)])] {
        let (out, overload) = sent(&request);
        assert_eq!((out.0.len(), overload), (request.0.len() + 19, None));
    }
}

#[test]
fn a_reply_loses_the_echo_that_would_push_it_past_576_bytes() {
    let mut driver = driver();
    let own = [b'x'; 39];
    let (sent, _) = driver.send(&discover().id(&own));
    for (last, echo) in [(4, Some(own.to_vec())), (5, None)] {
        let reply = request(&[(43, 255), (60, last)]).with(28, &[2]).with(270, &[2]).ports(67, 68);
        let out = driver.receive(&reply.infiniband().answering(&sent).id(&sent.client_id()));
        assert_sealed(&out.0);
        assert!(out.0.len() <= 576);
        assert_eq!(values(&out).remove(&61), echo);
    }
}

#[test]
fn a_reply_that_fills_its_slot_arrives_without_the_echo() {
    let mut driver = driver();
    let (sent, _) = driver.send(&discover().id(&[b'x'; 39]));
    let filling = [[(43, 255); 6].as_slice(), &[(60, 209)]].concat();
    let reply = request(&filling).with(28, &[2]).with(270, &[2]).ports(67, 68);
    let out = driver.receive(&reply.infiniband().answering(&sent).id(&sent.client_id()));
    assert_eq!((out.0.len(), values(&out)), (2044, values(&reply)));
}

proptest! {
    #[test]
    fn any_request_near_the_limit_keeps_its_options(
        mut options in vec((40_u8..90, 0_u8..60), 0..5),
        spare in 0_u8..25,
        names in 0_u8..4,
    ) {
        options.retain(|(code, _)| ![52, 53, 61].contains(code));
        let mut missing = 576 - request(&options).0.len() - usize::from(spare);
        while missing >= 2 {
            let len = (missing - 2).min(200);
            options.push((200 + options.len() as u8, len as u8));
            missing -= 2 + len;
        }
        let full = request(&options).with(FILE, &[names & 1]).with(SNAME, &[names & 2]);
        let (out, _) = sent(&full);
        prop_assert!(out.0.len() <= 576 || out.0.len() == full.0.len() + 19);
        // The identifier itself can move, once there is room for option 52.
        prop_assert!(out.0.len() <= 576 || names == 3 || spare < 3);
    }
}

/// Options in any order, with padding, repeats and odd lengths, and perhaps no end.
fn area(most: usize) -> impl Strategy<Value = Vec<u8>> {
    let code = prop::sample::select(&[0, 0, 12, 43, 50, 52, 53, 55, 60, 61, 61, 82][..]);
    let option = (code, prop_oneof![0..3_u8, 0..50_u8], 0..4_u8).prop_map(|(code, len, byte)| {
        let header = if code == 0 { vec![] } else { vec![code, len] };
        [header, vec![byte.min(code); len.into()]].concat()
    });
    (vec(option, 0..30), any::<bool>()).prop_map(move |(options, has_end)| {
        options.into_iter().chain(has_end.then(|| vec![255])).fold(vec![], |all, option| {
            if all.len() + option.len() <= most { [all, option].concat() } else { all }
        })
    })
}

proptest! {
    #[test]
    fn no_layout_of_options_near_the_limit_panics_or_leaves_an_old_byte(
        (options, file, sname) in (area(310), area(128), area(64)),
        (choice, fields) in (any::<u8>(), 0..4_u8),
    ) {
        let start = &discover().0[..Message::OPTIONS];
        let mut message = Message(resealed([start, &[53, 1, 1], &options].concat()));
        for (bit, start, options) in [(1, FILE, file), (2, SNAME, sname)] {
            message = message.with(start, if fields & bit == 0 { &[] } else { &options });
        }
        crate::checks::dhcp(&message.with(5, &[choice]).0);
    }
}
