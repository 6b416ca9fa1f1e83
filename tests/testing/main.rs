//! `ipoib::testing`, through nothing but the public API.

mod faults;
mod garbage;
mod interface;
mod node;
mod playing;
mod subnet;
