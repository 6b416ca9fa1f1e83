use ipoib_netstack::internal::translate::membership::{self, Change};

use crate::support::*;

fn changes(packet: &[u8]) -> String {
    let mut found = Vec::new();
    membership::reports(packet, |group, change| {
        found.push(format!(
            "{}{group}",
            if matches!(change, Change::Listen | Change::Answer) { '+' } else { '-' }
        ));
    });
    found.join(" ")
}

fn query(source: &str, group: &str, max_response_ms: u32) -> Vec<u8> {
    let (source, group) = (source.parse().unwrap(), group.parse().ok());
    emitted(|slot| membership::emit_query(slot, source, group, max_response_ms))
}

#[test]
fn linuxs_reports_of_every_version() {
    for (name, expected, suppresses) in [
        ("igmp1-report", "+239.1.2.1", true),
        ("igmp2-report", "+239.1.2.2", true),
        ("igmp2-leave", "-239.1.2.2", false),
        ("ipoib-igmp3-join", "+239.1.2.3", false),
        ("ipoib-igmp3-leave", "-239.1.2.3", false),
        ("igmp3-report", "+232.1.2.3", false),
        ("igmp3-leave", "-232.1.2.3", false),
        ("mld1-report", "+ff05::1:3", true),
        ("mld1-done", "-ff05::1:3", false),
        ("mld2-report", "+ff02::1:ff00:1 +ff02::1:ffa1:b201", false),
        ("igmp3-query", "", false),
        ("mld2-query", "", false),
    ] {
        assert_eq!(changes(&recorded(name)), expected, "{name}");
        assert_eq!(membership::is_suppressing_report(&recorded(name)), suppresses, "{name}");
    }
}

#[test]
fn sources_auxiliary_data_and_unknown_records_are_stepped_over() {
    let report = hex("2200 0000 0000 0004
                      0101 0002 e8000001 0a000008 0a000009 deadbeef
                      0700 0000 e8000002
                      0400 0000 0a000001
                      0100 0000 e8000003");
    let packet = resealed([&recorded("igmp3-report")[..24], &report].concat());
    assert_eq!(changes(&packet), "+232.0.0.1 -232.0.0.3");
}

#[test]
fn a_malformed_report_yields_nothing_at_all() {
    let report = recorded("mld2-report");
    assert_eq!(changes(&resealed(changed(&report, 55, &[3]))), "", "a record is missing");
    assert_eq!(changes(&changed(&report, 50, &[0, 0])), "", "the checksum is wrong");
    assert_eq!(changes(&changed(&recorded("igmp2-report"), 26, &[0, 0])), "");
    assert_eq!(changes(&resealed(recorded("mld1-report")[..70].to_vec())), "");
}

#[test]
fn general_queries_are_those_of_linuxs_bridge() {
    assert_eq!(query("0.0.0.0", "", 10_000), recorded("igmp3-query"));
    // The bridge pads its router alert with two Pad1 options; we use one PadN, as Linux's reports do.
    assert_eq!(query("fe80::5eff:fe10:1", "", 10_000), changed(&recorded("mld2-query"), 46, &[1]));
}

#[test]
fn a_group_query_goes_to_its_group() {
    let igmp = query("0.0.0.0", "239.1.2.3", 1_000);
    assert_eq!([&igmp[16..20], &igmp[28..32]], [[239, 1, 2, 3]; 2]);
    assert_sealed(&igmp);
    let mld = query("fe80::1", "ff05::1:3", 1_000);
    assert_eq!([&mld[24..40], &mld[56..72]], [&recorded("mld1-report")[24..40]; 2]);
    assert_sealed(&mld);
    assert_eq!(query("fe80::1", "239.1.2.3", 1_000), []);
}

/// RFC 3376 §4.1.1 and RFC 3810 §5.1.3: the time is (0x10 or 0x1000 | mantissa) << (exponent + 3).
#[test]
fn long_response_times_are_in_floating_point() {
    for (ms, code) in [(0, 1), (12_700, 127), (12_800, 0x80), (60_000, 0xa2), (u32::MAX, 0xff)] {
        assert_eq!(query("0.0.0.0", "", ms)[25], code, "{ms}");
    }
    for (ms, code) in
        [(32_767, 0x7fff_u16), (32_768, 0x8000), (100_000, 0x986a), (u32::MAX, 0xffff)]
    {
        assert_eq!(query("fe80::1", "", ms)[52..54], code.to_be_bytes(), "{ms}");
    }
}

/// RFC 4286 §3.2 and §3.3: type, interval, checksum, query interval and robustness, for one hop.
#[test]
fn router_advertisements_go_to_all_snoopers() {
    let advertisement = |source: &str| {
        emitted(|slot| membership::emit_router_advertisement(slot, source.parse().unwrap()))
    };
    let igmp = advertisement("10.0.0.1");
    assert_eq!(igmp[8..10], [1, 2]);
    assert_eq!(igmp[16..], hex("e000006a 94040000 307d cf03 007d 0002"));
    assert_sealed(&igmp);
    let mld = advertisement("fe80::1");
    assert_eq!(mld[4..8], [0, 16, 0, 1]);
    assert_eq!(mld[24..50], hex("ff020000 00000000 00000000 0000006a 3a00 0502 0000 0100 977d"));
    assert_eq!(mld[52..], hex("007d 0002"));
    assert_sealed(&mld);
}
