//! `ipoib doctor` on the software fabric. The lab's scenarios try it on a verbs port.

use serde_json::Value;

use crate::process::{Background, assert_fails, command, run};
use crate::sandbox::{AS_NOBODY, Need, sandboxed, set_tun_mode};

/// Exactly one check fails, with those words and a remedy, in both forms of the report.
#[track_caller]
pub fn assert_blames(line: &str, check: &str, words: &str) {
    let output = command(&format!("{line} --json")).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{line}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["ok"], false);
    let checks = report["checks"].as_array().unwrap();
    let failed: Vec<_> = checks.iter().filter(|check| check["status"] == "failed").collect();
    let [failure] = failed[..] else { panic!("{report:#}") };
    assert_eq!(failure["name"], check, "{report:#}");

    let output = command(line).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{line}");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains(words) && text.contains(failure["remedy"].as_str().unwrap()), "{text}");
}

#[test]
fn a_healthy_fabric_passes_every_check() {
    sandboxed(&[], || {
        let report = run("ipoib doctor --device soft --pkey 8001 --json");
        let report: Value = serde_json::from_str(&report).unwrap();
        let checks = report["checks"].as_array().unwrap();
        let passed = checks.iter().filter(|check| check["status"] == "ok");
        let names: Vec<_> = passed.filter_map(|check| check["name"].as_str()).collect();
        assert_eq!(
            names.join(" "),
            "tun device permissions link_layer port_state subnet_manager locked_memory \
             pool_memory dma_probe pkey broadcast_group"
        );
        assert_eq!(report["ok"], true);
        let text = run("ipoib doctor --device soft --pkey 8001");
        assert!(text.contains("ff12:401b:8001::ffff:ffff: MTU 2048"), "{text}");
    });
}

#[test]
fn each_broken_dma_path_has_its_own_words() {
    sandboxed(&[], || {
        for (fault, check, words) in [
            ("no_read", "dma_probe", "cannot read"),
            ("no_write", "dma_probe", "cannot write"),
            ("lost_writes", "dma_probe", "cannot write"),
            ("stale_reads", "dma_probe", "coherent"),
            ("impossible_completions", "dma_probe", "coherent"),
            ("negative_poll", "dma_probe", "coherent"),
            ("cannot_register", "pool_memory", "cannot be registered"),
        ] {
            let line = format!("env IPOIB_SOFT_FAULT={fault} ipoib doctor --device soft");
            assert_blames(&line, check, words);
        }
    });
}

#[test]
fn advice_from_the_library_names_the_flag_that_follows_it() {
    sandboxed(&[], || {
        let faulty = "env IPOIB_SOFT_FAULT=no_read ipoib";
        let flag = "--pool-memory heap";
        assert_blames(&format!("{faulty} doctor --device soft"), "dma_probe", flag);
        assert_fails(&format!("{faulty} up --device soft"), 1, &[flag]);
    });
}

#[test]
fn a_missing_adapter_and_unusable_memory_are_named() {
    sandboxed(&[], || {
        assert_blames("ipoib doctor --device no_such_hca", "device", "--device soft");
        let line = "ipoib doctor --device soft --pool-memory file:/dev/null";
        assert_blames(line, "pool_memory", "/dev/null");
    });
}

#[test]
fn an_ordinary_user_learns_what_the_tap_needs() {
    sandboxed(&[Need::Root, Need::Program("setpriv")], || {
        let line = format!("{AS_NOBODY} ipoib doctor --device soft");
        set_tun_mode("600");
        assert_blames(&line, "tun", "cannot open /dev/net/tun");
        set_tun_mode("666");
        assert_blames(&line, "tun", "CAP_NET_ADMIN");
    });
}

/// Runs the command that the report ends with.
fn follow_advice(report: &str) -> Background {
    let advice = report.lines().last().unwrap().split('`').nth(1).unwrap();
    let mut shell = command("sh -c");
    shell.arg(format!("PATH=/run/bin; exec {advice}"));
    Background::start(shell)
}

#[test]
fn a_file_is_checked_in_full_and_the_last_command_works_whatever_runs() {
    sandboxed(&[], || {
        let file = "/run/it's.toml";
        let write = |more: &str| {
            let text = format!("device = ['soft', 'soft']\nguid = 0x77\nvlan = '7=0x8007'\n{more}");
            std::fs::write(file, text).unwrap();
        };
        // Until it has an address, the kernel lets a socket bind any.
        run("ip link set lo up");
        let line = format!("ipoib doctor --config {file}");
        for (mistake, words) in [
            ("bridge = 'br9'", "no bridge br9"),
            ("user = 'no-such-user'", "no-such-user"),
            ("capture = '/run/no/file'", "/run/no/file"),
            ("capture = '/run/bin'", "is a directory"),
            ("metrics = '198.51.100.1:9617'", "cannot serve metrics"),
            ("interface = 'lo'", "is taken"),
        ] {
            write(mistake);
            assert_blames(&line, "settings", words);
        }
        write("mtu = 'large'");
        assert_fails(&line, 2, &["line 4"]);

        run("ip link add ib0 type veth");
        write("");
        let report = run(&line);
        for title in ["VLANs", "spare ports", "settings"] {
            assert!(report.contains(&format!("ok       {title}")), "{report}");
        }
        let mut driver = follow_advice(&report);
        run("ipoib status eib0 --wait 40s");
        write("interface = 'eib0'");
        let report = run(&line);
        assert!(
            report.ends_with("`ipoib reload eib0`.\n") && follow_advice(&report).wait().success()
        );
        let _successor = follow_advice(&run(&format!("{line} --pkey 0xffff")));
        assert_eq!(driver.wait().code(), Some(0));
    });
}
