//! Pool files beside `--user`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::node::{Host, stop};
use crate::process::{assert_fails, run};
use crate::sandbox::{Need, sandboxed};

const OPTIONS: &str = "--pool-memory file:/run/pool";

#[test]
fn a_pool_file_may_be_the_accounts_and_stays_so_for_a_reopening() {
    sandboxed(&[Need::Root], || {
        let host = Host::new(1);
        for mode in ["600", "644"] {
            run(&format!("install -m {mode} -o nobody /dev/null /run/pool"));
            let driver = host.up(&format!("{OPTIONS} --user nobody"));
            let pool = fs::metadata("/run/pool").unwrap();
            assert_eq!((pool.uid(), pool.mode() & 0o777, pool.len() > 0), (65534, 0o600, true));
            stop(driver);
        }
        for user in ["", "--user daemon"] {
            let line = host.here(&format!("ipoib up --device soft {OPTIONS} {user}"));
            assert_fails(line.trim(), 1, &["belongs to user 65534"]);
        }
    });
}

#[test]
fn root_follows_no_link_of_the_accounts() {
    sandboxed(&[Need::Root], || {
        run("ln -s /run/roots /run/pool");
        run("chown -h nobody /run/pool");
        let line = Host::new(1).here(&format!("ipoib up --device soft {OPTIONS} --user nobody"));
        assert_fails(&line, 1, &["pool link", "belongs to user 65534"]);
    });
}
