//! `--link-local guid`: the IPv6 addresses that an InfiniBand interface has, on an Ethernet one.
//!
//! The kernel cannot be made to derive them. It is told to make no link-local address, gets ours,
//! and takes the same interface identifier for SLAAC as its *token* (ip-token(8)).

use std::net::Ipv6Addr;

use anyhow::Context;
use ipnet::{IpNet, Ipv6Net};
use ipoib_netstack::{Guid, MacAddress};

use crate::daemon::host::{Description, HostInterface};

const PREFIX: u128 = 0xfe80 << 112;
const PREFIX_LEN: u8 = 64;
/// The "u" bit of an interface identifier (RFC 4291 §2.5.1).
const UNIVERSAL: u64 = 0x02 << 56;

/// RFC 4391 §8. A GUID in which the bit is set counts as a modified EUI-64 already, as in Linux.
pub fn of_port(guid: Guid) -> Ipv6Addr {
    with_identifier(guid.get() | UNIVERSAL)
}

/// RFC 2464 §4.
fn of_mac(mac: MacAddress) -> Ipv6Addr {
    let [a, b, c, d, e, f] = mac.octets();
    with_identifier(u64::from_be_bytes([a, b, c, 0xff, 0xfe, d, e, f]) ^ UNIVERSAL)
}

fn with_identifier(identifier: u64) -> Ipv6Addr {
    (PREFIX | u128::from(identifier)).into()
}

/// The `chosen` address, or else the kernel's own.
pub fn cidr(chosen: Option<Ipv6Addr>, mac: Option<MacAddress>) -> Option<IpNet> {
    Some(Ipv6Net::new_assert(chosen.or(mac.map(of_mac))?, PREFIX_LEN).into())
}

/// Whether the interface is in a state to use a link-local address.
pub fn belongs_on(interface: &Description, is_up: bool) -> bool {
    is_up && interface.port.is_none() && interface.has_ipv6
}

/// Has new addresses end as `link_local` does. With `None` the kernel derives them again.
pub fn set_identifier(
    interface: HostInterface,
    name: &str,
    link_local: Option<Ipv6Addr>,
) -> anyhow::Result<()> {
    interface.set_makes_link_local(link_local.is_none()).with_context(|| {
        format!(
            "cannot choose the link-local address of {name} (is IPv6 disabled, or the MTU under \
             1280?)"
        )
    })?;
    let token = Ipv6Addr::from(link_local.map_or(0, u128::from) & u128::from(u64::MAX));
    // It is refused where the kernel heeds no router advertisements, and so makes no addresses.
    if interface.set_token(token).is_err() && link_local.is_some() {
        log::info!(
            "the kernel does no SLAAC on {name}; if a network manager does, give it the token \
             {token}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_universal_bit_of_a_guid_is_set_and_that_of_a_mac_is_inverted() {
        // RFC 4391 §8.
        for guid in [0x0002_c903_00a1_b2c1, 0x0202_c903_00a1_b2c1] {
            assert_eq!(of_port(Guid::new(guid)).to_string(), "fe80::202:c903:a1:b2c1");
        }
        // The example of RFC 2464 §4.
        let mac = MacAddress::new([0x34, 0x56, 0x78, 0x9a, 0xbc, 0xde]);
        assert_eq!(of_mac(mac).to_string(), "fe80::3656:78ff:fe9a:bcde");
    }
}
