//! Makes the manual page from its template and the declared options, and checks the committed one.

use std::{env, fs};

use clap::CommandFactory;

use super::CommandLine;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/ipoib.8");
const TEMPLATE: &str = include_str!("../../packaging/ipoib.8.in");
const NOTICE: &str = ".\\\" Made from ipoib.8.in and the options' declarations. Do not edit.\n";

/// The options of a subcommand, or those of all subcommands for `ipoib`.
fn options(name: &str) -> String {
    let all = CommandLine::command();
    let command = if name == "ipoib" { &all } else { all.find_subcommand(name).unwrap() };
    let command = command.clone().disable_help_flag(name != "ipoib");
    let mut roff = Vec::new();
    clap_mangen::Man::new(command).render_options_section(&mut roff).unwrap();
    // Each of clap_mangen's sections becomes a part of the subcommand's.
    let lines = String::from_utf8(roff).unwrap().replace(".SH OPTIONS\n", "");
    let lines = lines.lines().filter(|line| !is_preamble(line));
    lines.map(|line| line.replace(".SH ", ".SS ") + "\n").collect()
}

/// clap_mangen defines a string for the apostrophe before each piece. The template has it once.
fn is_preamble(line: &str) -> bool {
    line.contains(".ds Aq")
}

#[test]
fn the_manual_page_is_up_to_date() {
    let lines = TEMPLATE.lines().map(|line| match line.strip_prefix(".\\\" OPTIONS ") {
        Some(name) => options(name),
        None => format!("{line}\n"),
    });
    let page = NOTICE.to_owned() + &lines.collect::<String>();
    if env::var_os("UPDATE_MANUAL").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    assert!(
        fs::read_to_string(PAGE).unwrap() == page,
        "packaging/ipoib.8 is stale; run `UPDATE_MANUAL=1 cargo test --lib manual`"
    );
}
