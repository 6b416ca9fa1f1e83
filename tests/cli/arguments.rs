//! Mistakes on the command line, and the help that prevents them.

use crate::process::{assert_fails, run};
use crate::sandbox::sandboxed;

#[test]
fn each_bad_argument_gets_one_error_that_says_what_was_expected() {
    for (arguments, words) in [
        ("--pkey 0x8000", &["P_Key", "expected"][..]),
        ("--pkey banana", &["banana", "hex"]),
        ("--address 192.0.2.1", &["prefix length", "10.0.0.1/24"]),
        ("--address 192.0.2.1/33", &["/32"]),
        ("--address ff02::1/64", &["unicast"]),
        ("--mac 01:00:5e:00:00:01", &["unicast"]),
        ("--mac 02:00", &["six hex pairs"]),
        ("--mtu 65520", &["68 to 4092"]),
        ("--guid 0x1", &["--device soft"]),
        ("--device soft:../up", &["fabric's name"]),
        ("--client-id other", &["mellanox"]),
        ("--vlan 4095=0x8001", &["4094"]),
        ("--vlan 7=0x8001 --vlan 7=0x8002", &["VLAN 7", "twice"]),
        ("--pkey 0x8001 --vlan 7=0x0001", &["0x0001", "twice"]),
        ("--pool-memory stack", &["hugepages"]),
        ("--busy-poll 5", &["unit"]),
        ("--busy-poll 1000years", &["at most"]),
        ("--station-idle 0s", &["1s"]),
        ("--max-stations 0", &["1 to"]),
        ("--send-slots 3", &["4 to 32768"]),
        ("--receive-slots 32769", &["4 to 32768"]),
        ("--metrics 9617", &["ADDR:PORT"]),
        ("--bridge br0 --address 192.0.2.1/24", &["ip address add 192.0.2.1/24 dev br0"]),
        ("a-name-of-16-char", &["15"]),
        ("ib%d", &["interface name"]),
        ("--frobnicate", &["--frobnicate"]),
    ] {
        assert_fails(&format!("ipoib up --check {arguments}"), 2, words);
    }
}

#[test]
fn settings_that_can_never_start_are_mistakes_with_or_without_check() {
    sandboxed(&[], || {
        std::fs::write("/run/empty", "").unwrap();
        run("ln /run/empty /run/alias");
        let long = "x".repeat(256);
        for (arguments, words) in [
            ("--mtu 1279 --address fd00::1/64", &["1280", "fd00::1/64"][..]),
            ("--bridge ib0", &["its own bridge"]),
            ("br0 --bridge br0", &["its own bridge"]),
            (&format!("--device soft:{}", &long[..65]), &["up to 64"]),
            ("--capture ./new --pool-memory file:new", &["the pool file"]),
            ("--user root", &["unprivileged"]),
            ("--user 0", &["unprivileged"]),
            ("--user ipoib:ipoib", &["cannot name a user"]),
            ("--metrics [ff02::1]:9617", &["group"]),
            ("--metrics [fe80::1]:9617", &["names no link"]),
            ("--capture /run/", &["cannot name a file"]),
            (&format!("--pool-memory file:/run/{long}"), &["cannot name a file"]),
            ("--capture /run/new --pool-memory file:/run/new", &["the pool file"]),
            ("--capture /run/alias --config /run/empty", &["the configuration"]),
        ] {
            for check in ["", "--check"] {
                assert_fails(&format!("ipoib up {check} {arguments}"), 2, words);
            }
        }
        run("ipoib up --check --mtu 1280 --address fd00::1/64 --metrics [fe80::1%2]:9617");
        run("ipoib up --check --mtu 68 --address 192.0.2.1/24");
    });
}

/// The long options of a subcommand, from its help.
pub fn long_options(subcommand: &str) -> Vec<String> {
    let help = run(&format!("ipoib {subcommand} --help"));
    let options = help.lines().filter_map(|line| {
        let mut words = line.split_whitespace().take_while(|word| word.starts_with('-'));
        let name = words.find_map(|word| word.strip_prefix("--"))?;
        name.split(['[', '.']).next()
    });
    options.map(Into::into).collect()
}

#[test]
fn the_manual_page_has_every_subcommand_and_option() {
    let page = include_str!("../../packaging/ipoib.8").replace("\\-", "-");
    let help = run("ipoib --help");
    let subcommands = help.lines().skip_while(|&line| line != "Commands:").skip(1);
    let subcommands: Vec<_> =
        subcommands.map_while(|line| line.split_whitespace().next()).collect();
    assert!(subcommands.contains(&"up"));
    for subcommand in subcommands.into_iter().filter(|&name| name != "help") {
        assert!(page.contains(&format!("ipoib {subcommand}")), "{subcommand}");
        for option in long_options(subcommand) {
            assert!(page.contains(&format!("--{option}")), "{subcommand} --{option}");
        }
    }
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(&format!("ipoib completions {shell}")).contains("pool-memory"), "{shell}");
    }
}
