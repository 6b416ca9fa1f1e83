//! Runs a test again in mount, network and process namespaces of its own, so that it can touch
//! nothing of the host's and leaves nothing behind. Without root, that takes a user namespace.

use std::io::Write;
use std::process::Command;
use std::{env, fs};

use crate::process::{run, succeeds};

const MARKER: &str = "IPOIB_TEST_SANDBOX";
/// Every user can reach it there, wherever it was built.
const SANDBOXED_BINARY: &str = "/run/bin/ipoib";
const UNSHARE: &str = "--mount --net --uts --pid --fork --kill-child --mount-proc";

/// Put it before a command to run that as a user with no privilege.
pub const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

#[derive(Clone, Copy)]
pub enum Need {
    /// More than one user, which an unprivileged user namespace does not have.
    Root,
    Program(&'static str),
}

pub fn binary() -> &'static str {
    if is_inside() { SANDBOXED_BINARY } else { env!("CARGO_BIN_EXE_ipoib") }
}

fn is_inside() -> bool {
    env::var_os(MARKER).is_some()
}

/// `test` must be a closure written in the test function, whose name it carries.
pub fn sandboxed<F: FnOnce()>(needs: &[Need], test: F) {
    if is_inside() {
        furnish();
        return test();
    }
    let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
    let name = path.split_once("::").unwrap().1;
    let is_root = rustix::process::geteuid().is_root();
    let unshare = if is_root { UNSHARE.into() } else { format!("--map-root-user {UNSHARE}") };
    if let Some(lack) = lack(needs, is_root, &unshare) {
        assert!(env::var("CI").as_deref() != Ok("true"), "cannot run without {lack}");
        // Not `eprintln!`, which the test harness would hide.
        let notice = format!("skipped {name}: it needs {lack}\n");
        return std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    let output = Command::new("unshare")
        .args(unshare.split(' '))
        .arg(env::current_exe().unwrap())
        .args(["--exact", name, "--nocapture"])
        .env(MARKER, "1")
        .env_remove("TMPDIR")
        .env_remove("IPOIB_SOFT_DIR")
        .env("PATH", search_path())
        .output()
        .unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

fn lack(needs: &[Need], is_root: bool, unshare: &str) -> Option<String> {
    if !succeeds(&format!("unshare {unshare} mount -t tmpfs tmpfs /run")) {
        return Some("root or user namespaces, and unshare(1)".into());
    }
    if let Err(error) = fs::File::options().read(true).write(true).open("/dev/net/tun") {
        return Some(format!("/dev/net/tun: {error}"));
    }
    let is_installed = |name| env::split_paths(&search_path()).any(|path| path.join(name).exists());
    [Need::Program("ip"), Need::Program("ping")].iter().chain(needs).find_map(|&need| match need {
        Need::Root => (!is_root).then(|| "root".into()),
        Need::Program(name) => (!is_installed(name)).then(|| format!("the program {name}")),
    })
}

fn furnish() {
    run("mount -t tmpfs -o mode=1777 tmpfs /run");
    fs::create_dir("/run/bin").unwrap();
    fs::write(SANDBOXED_BINARY, "").unwrap();
    let bound = Command::new("mount")
        .args(["--bind", env!("CARGO_BIN_EXE_ipoib"), SANDBOXED_BINARY])
        .status();
    assert!(bound.unwrap().success());
    // Fabrics, and the leases of DHCP clients.
    for directory in ["/tmp", "/dev/shm", "/var/lib"] {
        run(&format!("mount -t tmpfs tmpfs {directory}"));
    }
}

/// Replaces the sandbox's TUN device with one of this mode. Needs [`Need::Root`].
pub fn set_tun_mode(mode: &str) {
    run("mount -t tmpfs -o mode=755 tmpfs /dev/net");
    run(&format!("mknod -m {mode} /dev/net/tun c 10 200"));
}
