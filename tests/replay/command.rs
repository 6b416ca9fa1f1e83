//! `ipoib replay` as a user runs it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Output, Stdio};

use ipoib::internal::Format;
use tempfile::TempDir;

use crate::build::*;
use crate::containers::{gzip, pcapng};
use crate::framing::convert;

/// A directory that holds `in.pcap`.
struct Folder(TempDir);

impl Folder {
    fn new(input: &[u8]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.path("in.pcap"), input).unwrap();
        folder
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ipoib"));
        command.current_dir(&self.0).arg("replay").args(arguments.split(' '));
        command
    }

    fn run(&self, arguments: &str) -> (Option<i32>, String, String) {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn file_count(&self) -> usize {
        fs::read_dir(&self.0).unwrap().count()
    }
}

fn input() -> Vec<u8> {
    let frame = some_frame();
    let tagged = [&frame[..12], &[0x81, 0, 0, 123], &frame[12..]].concat();
    pcap(1, &[&frame, &tagged, &frame[..50]])
}

#[test]
fn the_summary_names_each_reason_and_the_flag_that_helps() {
    let folder = Folder::new(&input());
    let (status, summary, log) = folder.run("in.pcap -o out.pcap");
    assert_eq!((status, &*log), (Some(0), ""));
    for words in ["read      3", "converted 1", "1  truncated", "--vlan 123=0x807b"] {
        assert!(summary.contains(words), "{summary}");
    }
    assert_eq!((folder.read("out.pcap"), folder.file_count()), (convert(&input(), Format::Erf), 2));
}

#[test]
fn json_has_the_counts() {
    let folder = Folder::new(&input());
    let (_, text, _) = folder.run("in.pcap -o out.pcap --json --format ipoib --vlan 123=0x807b");
    let summary: serde_json::Value = serde_json::from_str(&text).unwrap();
    assert_eq!([&summary["read"], &summary["converted"], &summary["written"]], [3, 2, 2]);
    assert_eq!(summary["skipped"], serde_json::json!({"truncated": 1}));
    assert_eq!(folder.read("out.pcap")[20], 242);
}

#[test]
fn a_pipe_is_answered_record_by_record_and_the_summary_keeps_out_of_it() {
    let (input, folder) = (pcap(1, &[some_frame()]), Folder::new(b""));
    let mut command = folder.command("- -o - --json");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.as_ref().unwrap().write_all(&input).unwrap();
    let expected = convert(&input, Format::Erf);
    let mut answer = vec![0; expected.len()];
    child.stdout.as_mut().unwrap().read_exact(&mut answer).unwrap();
    assert_eq!(answer, expected);
    let rest = child.wait_with_output().unwrap();
    assert!(rest.status.success() && rest.stdout.is_empty() && rest.stderr.starts_with(b"{"));
}

#[test]
fn a_cut_off_file_succeeds_with_a_warning() {
    let folder = Folder::new(&input()[..200]);
    let (status, _, log) = folder.run("in.pcap -o out.pcap");
    assert_eq!(status, Some(0));
    assert!(log.starts_with("warning: in.pcap is cut off"), "{log}");
    assert_eq!(folder.read("out.pcap"), convert(&pcap(1, &[some_frame()]), Format::Erf));
}

#[test]
fn a_failure_midway_leaves_no_output_and_spares_an_older_one() {
    let folder = Folder::new(&[pcap(1, &vec![some_frame(); 3000]), vec![0xff; 16]].concat());
    fs::write(folder.path("old.pcap"), "precious").unwrap();
    for output in ["new.pcap", "old.pcap"] {
        let (status, summary, log) = folder.run(&format!("in.pcap -o {output}"));
        assert_eq!((status, &*summary), (Some(1), ""));
        assert!(log.starts_with("error: in.pcap: the record at byte 393024 claims"), "{log}");
    }
    assert_eq!((folder.file_count(), folder.read("old.pcap")), (2, b"precious".to_vec()));
}

#[test]
fn a_killed_replay_leaves_no_output() {
    let folder = Folder::new(b"");
    let mut child = folder.command("- -o out.pcap").stdin(Stdio::piped()).spawn().unwrap();
    // More than a pipe holds, so the replay is under way when this returns.
    child.stdin.as_ref().unwrap().write_all(&pcap(1, &vec![some_frame(); 10_000])).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!folder.path("out.pcap").exists());
}

#[test]
fn the_input_is_not_overwritten_under_any_name() {
    let folder = Folder::new(&input());
    symlink("in.pcap", folder.path("soft")).unwrap();
    fs::hard_link(folder.path("in.pcap"), folder.path("hard")).unwrap();
    for output in ["in.pcap", "./in.pcap", "soft", "hard"] {
        let (status, _, log) = folder.run(&format!("in.pcap -o {output}"));
        assert!(status == Some(2) && log.contains("same file"), "{log}");
    }
    let stream = || File::options().read(true).append(true).open(folder.path("in.pcap")).unwrap();
    let from_stdin = folder.command("- -o in.pcap").stdin(stream()).output().unwrap();
    let to_stdout = folder.command("in.pcap -o -").stdout(stream()).output().unwrap();
    assert_eq!([from_stdin.status.code(), to_stdout.status.code()], [Some(2); 2]);
    assert_eq!(folder.read("in.pcap"), input());
}

#[test]
fn an_existing_output_keeps_its_link_and_its_mode() {
    let folder = Folder::new(&input());
    File::create(folder.path("old"))
        .unwrap()
        .set_permissions(PermissionsExt::from_mode(0o600))
        .unwrap();
    symlink("old", folder.path("link")).unwrap();
    assert_eq!(folder.run("in.pcap -o link").0, Some(0));
    assert_eq!(folder.read("old"), convert(&input(), Format::Erf));
    assert_eq!(folder.path("old").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn only_a_capture_is_overwritten() {
    let (folder, output) = (Folder::new(&input()), convert(&input(), Format::Erf));
    let captures = [output.clone(), gzip(&input()), pcapng(Order::Big, 1), Vec::new()];
    for (name, old) in
        captures.map(|old| ("old", old)).into_iter().chain([("old.cap", vec![0; 99])])
    {
        fs::write(folder.path(name), old).unwrap();
        assert_eq!(folder.run(&format!("in.pcap -o {name}")).0, Some(0));
        assert_eq!(folder.read(name), output);
    }
    for old in [b"x".to_vec(), gzip(b"precious"), vec![0; 99]] {
        fs::write(folder.path("old"), &old).unwrap();
        let (status, _, log) = folder.run("in.pcap -o old");
        assert!(status == Some(1) && log.contains("something other than a capture"), "{log}");
        assert_eq!(folder.read("old"), old);
    }
}

#[test]
fn an_output_that_comes_into_use_during_the_replay_is_spared() {
    let folder = Folder::new(b"");
    let mut command = folder.command("- -o out.pcap");
    let child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // More than a pipe holds, so the replay is under way when this returns.
    child.stdin.as_ref().unwrap().write_all(&pcap(1, &vec![some_frame(); 10_000])).unwrap();
    let recording = File::create(folder.path("out.pcap")).unwrap();
    recording.lock().unwrap();
    let result = child.wait_with_output().unwrap();
    assert!(
        !result.status.success() && String::from_utf8(result.stderr).unwrap().contains("in use")
    );
    assert_eq!((folder.read("out.pcap"), folder.file_count()), (Vec::new(), 2));
}

#[test]
fn a_link_to_no_file_yet_and_a_descriptor_are_written_through() {
    let (folder, output) = (Folder::new(&input()), convert(&input(), Format::Erf));
    symlink("new", folder.path("link")).unwrap();
    assert_eq!(folder.run("in.pcap -o link").0, Some(0));
    assert_eq!(folder.read("new"), output);
    assert_eq!(folder.command("in.pcap -o /dev/fd/2").output().unwrap().stderr, output);
}

#[test]
fn a_name_that_ends_in_gz_gets_gzip() {
    let folder = Folder::new(&pcap(1, &vec![some_frame(); 3000]));
    assert_eq!(folder.run("in.pcap -o out.pcap.gz").0, Some(0));
    let unpacked =
        Command::new("gzip").arg("-dc").arg(folder.path("out.pcap.gz")).output().unwrap();
    assert!(unpacked.status.success());
    assert!(unpacked.stdout == convert(&folder.read("in.pcap"), Format::Erf));
    assert!(folder.read("out.pcap.gz").len() < unpacked.stdout.len() / 5);
}

#[test]
fn damage_and_a_full_table_are_warned_of_and_in_the_json() {
    let payload = encapsulated(IPV4, &udp(ip(1), ip(2), 3000));
    let records = (1..=129).map(|from| message(from, 0, 0, &payload).remove(0));
    let folder =
        Folder::new(&pcap(247, &[Vec::new()].into_iter().chain(records).collect::<Vec<_>>()));
    let (status, text, log) = folder.run("in.pcap -o out.pcap --json");
    assert_eq!(status, Some(0));
    assert!(log.contains("warning: in.pcap may be damaged: the record at byte 24"), "{log}");
    assert!(log.contains("warning: the table `connections` filled up at 128"), "{log}");
    let summary: serde_json::Value = serde_json::from_str(&text).unwrap();
    assert_eq!(summary["damage"], "the record at byte 24 is empty");
    assert_eq!(summary["full_tables"], serde_json::json!(["connections"]));
}

#[test]
fn each_mistake_is_named() {
    let folder = Folder::new(&input());
    for (arguments, status, words) in [
        ("absent.pcap -o out", 1, "cannot read absent.pcap: No such file"),
        (". -o out", 1, "it is a directory"),
        ("in.pcap -o absent/out", 1, "cannot write absent/out: No such file"),
        ("in.pcap -o .", 1, "cannot write .: Is a directory"),
        ("in.pcap -o /dev/full", 1, "error: cannot write the output: No space left"),
        ("in.pcap -o out --vlan 5=8001 --vlan 5=8002", 2, "VLAN 5 is mapped twice"),
        ("in.pcap -o out --vlan 5000=8001", 2, "not a VLAN id"),
    ] {
        let (code, _, log) = folder.run(arguments);
        assert!(code == Some(status) && log.contains(words), "{arguments}: {code:?} {log}");
    }
    assert_eq!(folder.file_count(), 1);
}
