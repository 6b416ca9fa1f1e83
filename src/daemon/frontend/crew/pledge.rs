//! Lets a worker finish with its slots even if the adapter goes meanwhile.
#![allow(unsafe_code)]

use ipoib_netstack::Link;
use ipoib_netstack::internal::{Lender, Pledge};

use crate::port::Port;

pub fn pledge(link: &Link<Port>) -> Pledge {
    let memory = link.adapter().memory().expect("a link has registered its pools");
    // SAFETY: a port registers once, so this is the mapping that holds the link's pools. It is
    // unmapped only with its last owner, and a pool file stays locked until then.
    unsafe { Pledge::new(link.pools_id(), Box::new(memory)) }
}
