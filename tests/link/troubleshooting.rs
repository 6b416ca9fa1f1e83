//! The manual keeps up with the names that `status` shows.

use ipoib_netstack::DropReason;

#[test]
fn every_drop_counter_is_explained() {
    let manual = include_str!("../../docs/troubleshooting.md");
    for reason in DropReason::ALL {
        assert!(manual.contains(&format!("`{reason}`")), "docs/troubleshooting.md lacks {reason}");
    }
}
