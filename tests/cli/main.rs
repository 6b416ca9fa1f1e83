//! The `ipoib` binary, as its users run it.
#![cfg(feature = "cli")]

mod arguments;
mod capture;
mod config;
mod demo;
mod dhcp;
mod doctor;
mod guests;
mod host;
mod interface;
mod library;
mod logging;
mod node;
mod pool;
mod process;
mod resources;
mod sandbox;
mod service;
mod status;
mod traffic;
