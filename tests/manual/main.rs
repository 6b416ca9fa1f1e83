//! docs/troubleshooting.md has every message that is in the source, and no other.

mod scan;
mod tokens;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use scan::{Kind, findings, words};

/// Files and directories that hold only tests, or the conformance suite's own checks.
const TESTS: [&str; 4] = ["tests.rs", "tests", "verbs/lab.rs", "conformance"];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn read(path: &str) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

fn sources(path: String) -> Vec<String> {
    match fs::read_dir(root().join(&path)) {
        _ if TESTS.iter().any(|tests| Path::new(&path).ends_with(tests)) => Vec::new(),
        Ok(entries) => entries
            .flat_map(|entry| sources(format!("{path}/{}", entry.unwrap().file_name().display())))
            .collect(),
        Err(_) => Vec::from_iter(path.ends_with(".rs").then_some(path)),
    }
}

/// What stands in the columns "Message" and "Name" of the manual's tables, with `<br>` between
/// entries. A row counts only if it explains them.
fn entries(manual: &str) -> Vec<&str> {
    let mut entries = Vec::new();
    for table in manual.split("\n\n").filter(|block| block.starts_with('|')) {
        let mut rows = table.lines().map(|row| row.split('|').map(str::trim));
        let header = rows.next().unwrap();
        for row in rows.skip(1) {
            let (listed, explanation): (Vec<_>, Vec<_>) =
                header.clone().zip(row).partition(|(title, _)| ["Message", "Name"].contains(title));
            if explanation.iter().any(|(_, cell)| !cell.is_empty()) {
                entries.extend(listed.iter().flat_map(|(_, cell)| cell.split("<br>")));
            }
        }
    }
    entries.retain(|entry| !entry.is_empty());
    entries
}

#[test]
fn the_manual_has_every_message_and_no_other() {
    let (manual, exceptions) =
        (read("docs/troubleshooting.md"), read("tests/manual/exceptions.txt"));
    let entries = entries(&manual);
    let exceptions: BTreeSet<_> =
        exceptions.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let mut unused: BTreeSet<_> = entries.iter().chain(&exceptions).copied().collect();
    let mut faults = BTreeSet::new();

    for path in ["src", "netstack/src"].into_iter().flat_map(|it| sources(it.into())) {
        for (kind, text) in findings(&read(&path)) {
            let line = format!("{path}: {text}");
            let mut covers = Vec::from_iter(exceptions.get(&*line));
            if kind != Kind::Unseen {
                covers.extend(entries.iter().filter(|entry| words(entry) == words(&text)));
            }
            if kind == Kind::Text {
                covers.extend(exceptions.get(&*format!("{path}: *")));
            }
            if covers.is_empty() {
                faults.insert(match kind {
                    Kind::Unseen => format!("no text is seen in {line}"),
                    _ => format!("no entry for {line}"),
                });
            }
            unused.retain(|it| !covers.contains(&it));
        }
    }
    faults.extend(unused.iter().map(|entry| format!("no source has: {entry}")));
    assert!(
        faults.is_empty(),
        "mend docs/troubleshooting.md, or tests/manual/exceptions.txt for what is no message:\n{}",
        Vec::from_iter(faults).join("\n")
    );
}

#[test]
fn messages_are_found_however_they_are_built() {
    let source = r##"
        fn open<'a>(mark: char) { // log::warn!("a comment");
            if mark == '"' { log::warn!("no room for {mac}: {error:#}; raise \
                                         the limit") }
            let cause = format!("the {} is gone", name);
            Error::new(kind, cause, "plug it in");
            some_new_wrapper(r#"the "disk" is full"#, "check the disk");
            log::info!("all is well");
            result.context("stuck")
        }
        #[cfg(test)]
        mod tests { fn check() { bail!("only a test") } }
        fn remedy() -> &'static str { "plug it in" }
        impl Display for Loss { fn fmt() { write!(f, "the cable is loose") } }
        fn name() -> &'static str { "probing" }
        counters! { sent "Packets sent.", }
    "##;
    let expected = [
        (Kind::Message, "no room for …: …".into()),
        (Kind::Message, "the … is gone".into()),
        (Kind::Text, "the \"disk\" is full".into()),
        (Kind::Message, "stuck".into()),
        (Kind::Text, "the cable is loose".into()),
        (Kind::Message, "probing".into()),
        (Kind::Message, "sent".into()),
    ];
    assert_eq!(findings(source), expected);
}

#[test]
fn a_report_whose_text_is_not_seen_is_a_finding() {
    for call in [r#"log::error!("{error}")"#, r#"Error::new(kind,cause,"try again")"#] {
        let source = format!(r#"fn one() {{ let cause = "it broke"; }} fn other() {{ {call} }}"#);
        assert_eq!(findings(&source)[1..], [(Kind::Unseen, call.into())]);
    }
}
