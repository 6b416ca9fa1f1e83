//! The log: whoever reads it, and whatever text it repeats.

use std::fs;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use crate::node::{Host, stop};
use crate::process::{Background, command, run, succeeds, wait_until};
use crate::sandbox::sandboxed;

const FORGERY: &str = "x\nerror: forged\x1b[31m";
const ESCAPED: &str = r"x\nerror: forged\u{1b}[31m";

fn fill(mut pipe: &PipeWriter) {
    rustix::io::ioctl_fionbio(pipe, true).unwrap();
    while pipe.write(b"\n").is_ok() {}
    rustix::io::ioctl_fionbio(pipe, false).unwrap();
}

#[test]
fn a_stalled_reader_holds_up_neither_the_start_nor_traffic_nor_the_exit() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let _peer = b.up("");
        let (_reader, writer) = io::pipe().unwrap();
        fill(&writer);
        let up = a.command("ipoib up -v --device soft --address 192.0.2.1/24");
        let driver = Background::start_with(up, Some(writer.into()));
        wait_until("it answers", || succeeds(&b.here("ping -c 1 -W 1 192.0.2.1")));
        stop(driver);
    });
}

#[test]
fn lines_that_were_lost_are_counted_and_reported_and_the_last_ones_arrive() {
    sandboxed(&[], || {
        let host = Host::new(1);
        run("mount -t tmpfs -o size=4k tmpfs /var/lib");
        fs::write("/var/lib/filler", "x").unwrap();
        let log = fs::File::create("/var/lib/log").unwrap();
        let up = host.command("ipoib up --device soft");
        let driver = Background::start_with(up, Some(log.into()));
        wait_until("the driver answers", || succeeds(&host.here("ipoib status")));
        assert!(host.status()["counters"]["log_lines_lost"].as_u64() >= Some(2));
        fs::remove_file("/var/lib/filler").unwrap();
        stop(driver);
        let log = fs::read_to_string("/var/lib/log").unwrap();
        assert!(log.starts_with("warning: ") && log.contains(" log lines were lost"), "{log}");
        assert!(log.ends_with("ib0: stopped\n"), "{log}");
    });
}

#[test]
fn a_reader_that_resumes_gets_what_was_queued() {
    sandboxed(&[], || {
        let (reader, writer) = io::pipe().unwrap();
        fill(&writer);
        let driver = Background::start_with(command("ipoib up --device soft"), Some(writer.into()));
        wait_until("the driver answers", || succeeds("ipoib status"));
        let mut lines =
            BufReader::new(reader).lines().map(Result::unwrap).filter(|line| !line.is_empty());
        assert!(lines.next().unwrap().starts_with("ib0: on soft"));
        driver.signal(Signal::TERM);
        assert_eq!(lines.last().unwrap(), "ib0: stopped");
    });
}

#[test]
fn a_name_forges_no_line_in_the_log_the_status_or_an_error() {
    sandboxed(&[], || {
        let assert_escaped = |text: &str| {
            assert!(text.contains(r"x\nerror: forged"), "{text}");
            assert!(!text.contains("\nerror: forged") && !text.contains('\x1b'), "{text}");
        };
        let with_forgery = |line| {
            let mut command = command(line);
            command.current_dir("/run").arg(FORGERY);
            Background::start(command)
        };
        for (line, code) in [
            ("ipoib replay -o /dev/null", 1),
            ("ipoib up --config", 2),
            ("ipoib up --pkey", 2),
            ("ipoib status", 2),
            ("ipoib", 2),
        ] {
            let mut process = with_forgery(line);
            assert_eq!(process.wait().code(), Some(code), "{line}");
            assert_escaped(&process.log());
        }
        let driver = with_forgery("ipoib up --device soft --capture");
        wait_until("the driver answers", || succeeds("ipoib status"));
        for text in [run("ipoib status"), stop(driver)] {
            assert_escaped(&text);
            assert!(text.contains(ESCAPED), "{text}");
        }
    });
}

#[test]
fn only_the_journal_is_told_each_lines_priority() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let metadata = log.as_file().metadata().unwrap();
    for (inode, start) in [(metadata.ino(), "<3>error: "), (metadata.ino() + 1, "error: ")] {
        let mut up = command("ipoib up --check --bridge ib0");
        up.env("JOURNAL_STREAM", format!("{}:{inode}", metadata.dev()));
        up.stderr(fs::File::create(&log).unwrap()).status().unwrap();
        assert!(fs::read_to_string(&log).unwrap().starts_with(start));
    }
}
