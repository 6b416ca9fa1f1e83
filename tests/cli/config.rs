//! Configuration files, through `ipoib up --check`.

use tempfile::NamedTempFile;

use crate::arguments::long_options;
use crate::process::{assert_fails, run};

const VERSION_0_1: &str = include_str!("fixtures/config-0.1.toml");
const VERSION_0_1_AS_FLAGS: &str = "fabric0 --device soft:lab --pkey 7fff \
    --address 192.0.2.10/24 --address 2001:db8::a/64 --mac 02:00:5e:10:00:ab \
    --mtu 1500 --guid f452:1403:00a1:b2c1 --client-id mellanox --leave-groups --persist --max-stations 64 \
    --station-idle 600s --user nobody --capture /var/log/ipoib/trace.pcap --metrics [::1]:9617 \
    --pool-memory hugepages --no-offload=false --busy-poll 50us --vlan 100=8001 --vlan 200=80ab";

fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn check(file: &NamedTempFile) -> String {
    format!("ipoib up --check --config {}", file.path().display())
}

#[track_caller]
fn understood(bytes: impl AsRef<[u8]>, flags: &str) -> String {
    let file = file(bytes);
    run(&format!("{} {flags}", check(&file)))
}

#[test]
fn a_file_of_version_0_1_means_what_its_flags_mean() {
    let settings = understood(VERSION_0_1, "");
    assert_eq!(settings, run(&format!("ipoib up --check {VERSION_0_1_AS_FLAGS}")));
    assert!(settings.contains("guid = \"0xf452140300a1b2c1\"\n"), "{settings}");
    assert_eq!(understood(&settings, ""), settings);
}

#[test]
fn every_option_is_a_key_that_takes_effect() {
    let settings = understood(VERSION_0_1, "")
        + &understood("bridge = 'br0'\nsend-slots = 8\nreceive-slots = 9\nlink-local = 'mac'", "")
        + &understood("takeover = true\nthreads = 2\npool-offset = 0x0", "")
        + &understood("vhost-user = ['/run/vm']\nvhost-user-group = 'kvm'", "");
    for option in long_options("up") {
        let is_setting = !["config", "check", "help", "verbose", "quiet"].contains(&&*option);
        assert_eq!(settings.contains(&format!("\n{option} = ")), is_setting, "{option}");
    }
}

#[test]
fn the_packaged_example_loads_with_and_without_its_comments() {
    let example = include_str!("../../packaging/example.toml");
    assert!(understood(example, "").contains("mlx5_0:1"));
    let commented = example.lines().filter_map(|line| line.strip_prefix("# "));
    let settings: Vec<_> = commented.filter(|line| line.contains(" = ")).collect();
    assert_eq!(understood(settings.join("\n"), "").lines().count(), settings.len());
}

#[test]
fn the_way_a_file_was_saved_or_typed_makes_no_difference() {
    let expected = understood(VERSION_0_1, "");
    let utf16 = format!("\u{feff}{VERSION_0_1}");
    let respelt = |old, new| VERSION_0_1.replace(old, new).into_bytes();
    for (index, bytes) in [
        format!("\u{feff}{VERSION_0_1}").into_bytes(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        utf16.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        // As after `echo >>FILE`.
        utf16.encode_utf16().flat_map(u16::to_le_bytes).chain([b'\n']).collect(),
        [b"# caf\xe9\n", VERSION_0_1.as_bytes()].concat(),
        respelt("\n", "\r\n"),
        respelt("\n", "\r"),
        respelt("0x7fff", "0x7FFF"),
        respelt("0x7fff", "0X7FFF"),
        respelt("0x7fff", "\"7fff\""),
        respelt("00:ab", "00:AB"),
        respelt("0xf452140300a1b2c1", "0xF452_1403_00A1_B2C1"),
        respelt("0xf452140300a1b2c1", "\"0xf452140300a1b2c1\""),
        respelt("0xf452140300a1b2c1", "\"f452:1403:00a1:b2c1\""),
        respelt(" = ", "\u{a0}=\u{a0}"),
        respelt("client-id", "client_id"),
        respelt("[vlan]\n100 = 0x8001\n200 = \"0x80ab\"", "vlan = ['100=8001', '200=0x80AB']"),
    ]
    .into_iter()
    .enumerate()
    {
        assert_ne!(bytes, VERSION_0_1.as_bytes(), "variant {index}");
        assert_eq!(understood(bytes, ""), expected, "variant {index}");
    }
}

#[test]
fn a_quoted_value_is_never_altered() {
    let path = "/tmp/RUN0X1\u{a0}# 0X2.pcap";
    for quoted in [
        format!("\"{path}\""),
        format!("'{path}'"),
        format!("\"\"\"\n{path}\"\"\""),
        format!("'''\r\n{path}'''"),
    ] {
        // The apostrophe in the comment opens no string.
        let text = format!("# Bob's\ncapture\u{a0}=\u{a0}{quoted}\npkey\u{a0}= 0X8001");
        assert_eq!(understood(text, ""), format!("pkey = \"0x8001\"\ncapture = \"{path}\"\n"));
    }
}

#[test]
fn flags_override_the_file() {
    let settings = understood(VERSION_0_1, "ib7 --address 192.0.2.9/24 --persist=false");
    for line in [
        "interface = \"ib7\"",
        "address = [\"192.0.2.9/24\"]",
        "persist = false",
        "max-stations = 64",
    ] {
        assert!(settings.lines().any(|found| found == line), "{line} in\n{settings}");
    }
}

#[test]
fn a_mistake_is_reported_with_its_line_and_what_was_expected() {
    for (text, words) in [
        ("adress = '192.0.2.1/24'", &["line 3", "`adress`", "address, mac"][..]),
        ("pkey = 0x18001", &["line 3", "pkey", "four hex digits"]),
        ("pkey = 8001", &["line 3", "start with 0x"]),
        ("guid = 0x10002c903000b6521", &["line 3", "16 hex digits"]),
        ("guid = 0002:c903:000b:6521", &["line 3", "double quotes"]),
        ("persist = 'yes'", &["line 3", "true or false"]),
        ("busy-poll = 5", &["line 3", "unit"]),
        ("max-stations = -1", &["line 3", "1 to"]),
        ("mac = ['02:00:00:00:00:01']", &["line 3", "one value"]),
        ("capture = ''", &["line 3", "empty"]),
        ("address = [\r\n'192.0.2.1/24',\r\n'192.0.2.2',\r\n]", &["line 5", "CIDR"]),
        ("user = 'again'", &["line 3", "each key once"]),
        ("client-id = 'keep'\nclient_id = 'guid'", &["line 4", "twice"]),
        ("[vlan]\n7 = 0x8001\npkey = 0xffff", &["line 5", "above [vlan]"]),
    ] {
        let file = file(format!("\u{feff}# Settings\r\nuser = 'nobody'\r\n{text}\r\n"));
        assert_fails(&check(&file), 2, words);
    }
    assert_fails("ipoib up --check --config /nonexistent.toml", 2, &["/nonexistent.toml"]);
    assert_fails("ipoib up --check --config /dev/zero", 2, &["1 MiB"]);
}
