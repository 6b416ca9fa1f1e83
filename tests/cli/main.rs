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
mod moves;
mod node;
mod peers;
mod play;
mod pool;
mod process;
mod reload;
mod resources;
mod restart;
mod sandbox;
mod service;
mod spares;
mod status;
mod steady;
mod takeover;
mod threads;
mod traffic;
mod vhost;
