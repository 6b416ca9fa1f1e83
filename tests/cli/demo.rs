//! `ipoib demo`.

use crate::process::run;
use crate::sandbox::{AS_NOBODY, Need, sandboxed, set_tun_mode};

/// With no search path, so that it can start no other program.
#[track_caller]
fn assert_tells_the_story(prefix: &str, nodes: &str) -> String {
    let story = run(&format!("{prefix} env PATH=/nonexistent ipoib demo"));
    for text in [
        nodes,
        // RFC 826, and RFC 4391 §9.2.
        "000108000604",
        "002008001404",
        "ff12:401b:ffff::ffff:ffff",
        "IPv4 reply from 192.0.2.2",
        "IPv6 reply from 2001:db8::2",
        "arrived intact",
        "buffers are accounted for",
    ] {
        assert!(story.contains(text), "no `{text}` in\n{story}");
    }
    assert_eq!(run("ip -brief link").lines().count(), 1);
    assert_eq!(run("find /run /tmp /dev/shm -name *demo* -o -name ipoib-fabric-*"), "");
    story
}

#[test]
fn the_demo_runs_on_tap_nodes() {
    sandboxed(&[], || drop(assert_tells_the_story("", "each a TAP interface")));
}

#[test]
fn the_demo_needs_no_root() {
    sandboxed(&[Need::Root, Need::Program("setpriv")], || {
        set_tun_mode("666");
        assert_tells_the_story(AS_NOBODY, "each a TAP interface");
    });
}

#[test]
fn without_tun_the_demo_says_so_and_uses_smoltcp() {
    sandboxed(&[Need::Root, Need::Program("setpriv")], || {
        set_tun_mode("600");
        let story = assert_tells_the_story(AS_NOBODY, "each a smoltcp stack");
        assert!(story.starts_with("TAP nodes are not available here: cannot open /dev/net/tun"));
    });
}

#[test]
fn without_user_namespaces_the_demo_says_so_and_uses_smoltcp() {
    sandboxed(&[Need::Root, Need::Program("setpriv"), Need::Program("unshare")], || {
        set_tun_mode("666");
        // A user who has no mapping in its namespace may not create another.
        let prefix = format!("{AS_NOBODY} unshare --user");
        let story = assert_tells_the_story(&prefix, "each a smoltcp stack");
        assert!(story.contains("not available here: cannot create a user namespace"), "{story}");
    });
}
