//! The `ipoib` command.

fn main() {}
