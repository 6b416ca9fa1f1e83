//! Processes under load, one of which is stopped or killed. The children are this test binary.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use ipoib::PoolMemory;
use ipoib::soft::{Random, SharedPort};
use ipoib_netstack::adapter::Path as FabricPath;
use ipoib_netstack::internal::harness::{Endpoints, SLOTS};
use ipoib_netstack::{Gid, Guid, Qpn};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, Uid, WaitOptions, geteuid, getrlimit, kill_process, prlimit,
    waitpid,
};

use crate::shared::{SharedHarness, arm, is_readable_within, node, route};

const DIRECTORY: &str = "IPOIB_SOFT_DIR";
const GUID: &str = "IPOIB_TEST_ECHO_GUID";
const USER: &str = "IPOIB_TEST_ECHO_USER";
const LIMIT: Duration = Duration::from_secs(60);

fn open(directory: &Path, guid: Option<Guid>) -> (SharedHarness, Qpn) {
    node(SharedPort::open_in(directory, "test", guid, &PoolMemory::Heap).unwrap())
}

/// Returns each datagram to its sender, sleeping whenever it can, until its stdin closes.
#[test]
#[ignore = "the child process of the other tests here"]
fn echo() {
    let Ok(guid) = env::var(GUID) else { return };
    let (mut harness, queue) =
        node(SharedPort::open("test", guid.parse().ok(), &PoolMemory::Heap).unwrap());
    if let Ok(user) = env::var(USER) {
        rustix::thread::set_thread_uid(Uid::from_raw(user.parse().unwrap())).unwrap();
    }
    println!("\nqueue {}", queue.get());
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    });
    let (mut back, mut was_short) = (None, false);
    loop {
        while let Some(datagram) = harness.arrived.pop_front() {
            let datagram = datagram.unwrap();
            let route = *back.get_or_insert_with(|| {
                let mut path = FabricPath::default();
                path.lid = datagram.received.source_lid;
                harness.route(queue, &path, datagram.received.source_qpn).unwrap()
            });
            harness.send_and_wait(&route, &datagram.payload).unwrap();
        }
        harness.fill_receives().unwrap();
        let completions = arm(&mut harness);
        if harness.adapter().counters().peers_delayed > 0
            && !std::mem::replace(&mut was_short, true)
        {
            println!("short");
        }
        if completions == 0 {
            // Far longer than the test waits, so that a lost wake-up fails it.
            is_readable_within(&harness, 1_000_000);
        }
    }
}

struct Echo {
    process: Child,
    route: Endpoints,
    /// Marks its payloads.
    tag: u64,
    sent: u64,
    /// One more than the number of the last echo.
    heard: u64,
    lost: u64,
}

impl Echo {
    fn start(us: &mut (SharedHarness, Qpn), directory: &Path, guid: u64, wrapper: &[&str]) -> Self {
        let mut process = Command::new("env")
            .args(wrapper)
            .arg(env::current_exe().unwrap())
            .args(["processes::echo", "--exact", "--ignored", "--nocapture"])
            .envs([(DIRECTORY, directory.to_str().unwrap()), (GUID, &format!("{guid:x}"))])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        let queue = lines.find_map(|line| line.ok()?.strip_prefix("queue ")?.parse().ok());
        let queue = Qpn::new(queue.expect("the child did not start"));
        let route = route(us, Gid::link_local(Guid::new(guid)), queue).unwrap();
        Self { tag: process.id().into(), process, route, sent: 0, heard: 0, lost: 0 }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn payload(tag: u64, number: u64) -> Vec<u8> {
    let mut random = Random::new(tag << 32 ^ number);
    let repeats = 1 + random.below(170) as usize;
    [tag, number, random.number()].map(u64::to_be_bytes).concat().repeat(repeats)
}

/// Keeps `steady` a window full, which no ring overflows with, and floods `victim`, until `is_done`.
/// Whatever comes back must be intact and in order.
fn load(
    harness: &mut SharedHarness,
    steady: &mut Echo,
    mut victim: Option<&mut Echo>,
    is_done: impl Fn(&SharedHarness, &Echo, Option<&Echo>) -> bool,
) {
    let start = Instant::now();
    while !is_done(harness, steady, victim.as_deref()) {
        assert!(start.elapsed() < LIMIT, "stalled: {:?}", harness.adapter().counters());
        let has_room = steady.sent - steady.heard < 64;
        for echo in [has_room.then_some(&mut *steady), victim.as_deref_mut()].into_iter().flatten()
        {
            echo.sent += harness.post(&echo.route, &[payload(echo.tag, echo.sent)]).unwrap() as u64;
        }
        if harness.poll().unwrap() == 0 {
            thread::yield_now();
        }
        assert!(harness.sent.drain(..).all(|sent| sent.is_ok()));
        for datagram in harness.arrived.drain(..).map(Result::unwrap) {
            let word = |at| u64::from_be_bytes(*datagram.payload[at..].first_chunk().unwrap());
            let (tag, number) = (word(0), word(8));
            assert!(datagram.payload == payload(tag, number), "a datagram was corrupted");
            let echoes = [Some(&mut *steady), victim.as_deref_mut()];
            if let Some(echo) = echoes.into_iter().flatten().find(|echo| echo.tag == tag) {
                echo.lost += number.checked_sub(echo.heard).expect("out of order");
                echo.heard = number + 1;
            }
        }
        harness.fill_receives().unwrap();
    }
    assert_eq!(steady.lost, 0);
}

/// Runs until `steady`, and `victim` if `both`, have echoed this many datagrams sent from now on.
fn exchange(
    harness: &mut SharedHarness,
    steady: &mut Echo,
    victim: &mut Echo,
    count: u64,
    both: bool,
) {
    let goals = (steady.sent + count, if both { victim.sent + count } else { 0 });
    load(harness, steady, Some(victim), |_, steady, victim| {
        steady.heard >= goals.0 && victim.is_some_and(|victim| victim.heard >= goals.1)
    });
}

#[test]
fn a_stopped_process_stalls_nobody_and_resumes() {
    let directory = tempfile::tempdir().unwrap();
    let mut us = open(directory.path(), None);
    let [mut steady, mut victim] =
        [1, 2].map(|guid| Echo::start(&mut us, directory.path(), guid, &[]));
    for round in 0..3 {
        exchange(&mut us.0, &mut steady, &mut victim, 500, true);
        victim.signal(Signal::STOP);
        let before = us.0.adapter().counters().drop_peer_stalled;
        load(&mut us.0, &mut steady, Some(&mut victim), |harness, _, _| {
            harness.adapter().counters().drop_peer_stalled > before
        });
        exchange(&mut us.0, &mut steady, &mut victim, 1000, false);
        // A newcomer does not wait for the stopped one either.
        let mut newcomer = Echo::start(&mut us, directory.path(), 3 + round, &[]);
        exchange(&mut us.0, &mut steady, &mut newcomer, 50, true);
        victim.signal(Signal::CONT);
    }
    exchange(&mut us.0, &mut steady, &mut victim, 500, true);
    assert!(us.0.adapter().counters().kept_contract());
}

#[test]
fn a_killed_process_harms_nobody_and_frees_its_guid() {
    let directory = tempfile::tempdir().unwrap();
    let mut us = open(directory.path(), None);
    let mut steady = Echo::start(&mut us, directory.path(), 1, &[]);
    for round in 0..12 {
        let mut victim = Echo::start(&mut us, directory.path(), 2, &[]);
        exchange(&mut us.0, &mut steady, &mut victim, 100 + 37 * round, true);
        victim.signal(Signal::KILL);
        exchange(&mut us.0, &mut steady, &mut victim, 200, false);
    }
    let counters = us.0.adapter().counters();
    assert!(counters.kept_contract() && counters.peers_corrupt == 0, "{counters:?}");
    let entries = std::fs::read_dir(directory.path().join("test")).unwrap();
    let is_socket =
        |entry: &std::fs::DirEntry| entry.path().extension().is_some_and(|end| end == "port");
    assert_eq!(entries.map(Result::unwrap).filter(is_socket).count(), 3, "stale sockets pile up");
}

#[test]
fn a_process_that_ran_out_of_descriptors_takes_the_newcomer_once_it_has_some() {
    // With none it cannot accept the call, and with one it cannot take the rings' file.
    for spare in [0, 1] {
        let directory = tempfile::tempdir().unwrap();
        let mut earlier = open(directory.path(), None);
        let mut echo = Echo::start(&mut earlier, directory.path(), 1, &[]);
        let pid = Pid::from_child(&echo.process);
        let is_free =
            |number: &u64| std::fs::read_link(format!("/proc/{pid}/fd/{number}")).is_err();
        let current = (0..).filter(is_free).nth(spare);
        let usual = getrlimit(Resource::Nofile);
        prlimit(Some(pid), Resource::Nofile, Rlimit { current, ..usual }).unwrap();

        let mut later = open(directory.path(), None);
        let to_echo =
            route(&mut later, Gid::link_local(Guid::new(1)), echo.route.remote_qpn).unwrap();
        later.0.send_and_wait(&to_echo, b"waited").unwrap();
        let mut lines = BufReader::new(echo.process.stdout.as_mut().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "short");
        prlimit(Some(pid), Resource::Nofile, usual).unwrap();
        later.0.expect(b"waited").unwrap();
    }
}

#[test]
fn an_adapter_that_overruns_keeps_only_what_it_has_receives_for() {
    let directory = tempfile::tempdir().unwrap();
    let mut us = open(directory.path(), None);
    let echo = Echo::start(&mut us, directory.path(), 1, &["IPOIB_SOFT_FAULT=overruns"]);
    echo.signal(Signal::STOP);
    waitpid(Some(Pid::from_child(&echo.process)), WaitOptions::UNTRACED).unwrap();
    for number in 0..3 * SLOTS {
        us.0.send_and_wait(&echo.route, &number.to_be_bytes()).unwrap();
    }
    echo.signal(Signal::CONT);
    for number in 0..SLOTS {
        us.0.expect(&number.to_be_bytes()).unwrap();
        us.0.fill_receives().unwrap();
    }
    // This too is lost until the receives have been posted again.
    let start = Instant::now();
    while us.0.arrived.is_empty() && start.elapsed() < LIMIT {
        us.0.send_and_wait(&echo.route, b"later").unwrap();
    }
    assert_eq!(us.0.next_arrived().unwrap().unwrap().payload, b"later");
}

/// Says why a test cannot run, which in CI is a failure.
fn cannot_run(why: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "{why}");
    eprintln!("not run: {why}");
}

#[test]
fn a_process_in_other_namespaces_is_reached() {
    let unshare = ["unshare", "--map-root-user", "--net", "--ipc", "--pid", "--kill-child"];
    if !Command::new("env").args(unshare).arg("true").status().is_ok_and(|status| status.success())
    {
        return cannot_run("this user cannot make user namespaces");
    }
    let directory = tempfile::tempdir().unwrap();
    let mut us = open(directory.path(), None);
    let mut echo = Echo::start(&mut us, directory.path(), 1, &unshare);
    load(&mut us.0, &mut echo, None, |_, echo, _| echo.heard >= 500);
}

#[test]
fn a_process_that_has_dropped_root_is_reached_by_a_later_one() {
    if !geteuid().is_root() {
        return cannot_run("changing user needs root");
    }
    let directory = tempfile::tempdir().unwrap();
    let mut earlier = open(directory.path(), None);
    let mut echo = Echo::start(&mut earlier, directory.path(), 1, &[&format!("{USER}=65534")]);
    let mut later = open(directory.path(), None);
    echo.route = route(&mut later, Gid::link_local(Guid::new(1)), echo.route.remote_qpn).unwrap();
    load(&mut later.0, &mut echo, None, |_, echo, _| echo.heard >= 500);
}

#[test]
fn another_user_is_kept_out_even_if_the_directory_is_opened_up() {
    use std::os::unix::fs::{PermissionsExt, chown};
    if !geteuid().is_root() {
        return cannot_run("changing user needs root");
    }
    let directory = tempfile::tempdir().unwrap();
    let fabric = directory.path().join("test");
    let (mut harness, _) = open(directory.path(), None);
    let mut paths = std::fs::read_dir(&fabric).unwrap().map(|entry| entry.unwrap().path());
    let socket = paths.find(|path| path.extension().is_some_and(|end| end == "port")).unwrap();
    for path in [directory.path(), &fabric, &socket] {
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o777)).unwrap();
    }
    let stranger = thread::spawn(|| {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        std::os::unix::net::UnixStream::connect(socket).unwrap()
    });
    let _connection = stranger.join().unwrap();
    arm(&mut harness);
    assert_eq!(harness.adapter().counters().peers_refused, 1);

    std::fs::set_permissions(&fabric, PermissionsExt::from_mode(0o700)).unwrap();
    chown(&fabric, Some(65534), None).unwrap();
    let error = SharedPort::open_in(directory.path(), "test", None, &PoolMemory::Heap).unwrap_err();
    assert!(error.cause().contains("belongs to another user"), "{error}");
}
