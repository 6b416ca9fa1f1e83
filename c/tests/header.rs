//! The header that is checked in is the one that the source gives.

use std::{env, fs};

#[test]
fn the_header_is_up_to_date() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let mut header = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/lib.rs")
        .generate()
        .unwrap()
        .write(&mut header);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write("include/ipoib.h", &header).unwrap();
    }
    assert!(fs::read("include/ipoib.h").unwrap() == header, "run this test with UPDATE_HEADER=1");
}
