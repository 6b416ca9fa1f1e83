//! Parsers for the settings whose type alone does not say what is allowed.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use ipoib_netstack::MacAddress;

use crate::daemon::frontend::MOST_QUEUES;

const STATIONS: RangeInclusive<usize> = 1..=65_536;
const SLOTS: RangeInclusive<usize> = 4..=32_768;
/// From the smallest MTU that IPv4 allows (RFC 791) to the largest of IPoIB's datagram mode.
const MTUS: RangeInclusive<usize> = 68..=4092;
const LONGEST_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);

pub fn mac(text: &str) -> Result<MacAddress, String> {
    match text.parse::<MacAddress>() {
        Ok(mac) if mac.is_unicast() => Ok(mac),
        Ok(mac) => Err(format!(
            "an interface cannot have {mac}; expected a unicast MAC: not zero, with an even first \
             octet"
        )),
        Err(error) => Err(error.to_string()),
    }
}

pub fn mtu(text: &str) -> Result<usize, String> {
    within(text, "an MTU", MTUS)
}

pub fn stations(text: &str) -> Result<usize, String> {
    within(text, "a number of stations", STATIONS)
}

pub fn threads(text: &str) -> Result<usize, String> {
    within(text, "a number of threads", 1..=1 + MOST_QUEUES)
}

pub fn slots(text: &str) -> Result<usize, String> {
    within(text, "a number of slots", SLOTS)
}

/// In decimal, or in hexadecimal as `lspci` and data sheets give one.
pub fn offset(text: &str) -> Result<u64, String> {
    let digits = text.trim().to_ascii_lowercase();
    let number = digits.strip_prefix("0x").map_or(digits.parse(), |it| u64::from_str_radix(it, 16));
    number
        .map_err(|_| format!("`{text}` is not an offset; expected bytes, such as 65536 or 0x10000"))
}

/// Whether the account exists is the host's affair, and is found out at the start.
pub fn user(text: &str) -> Result<String, String> {
    if text == "root" || text.parse() == Ok(0_u32) {
        return Err(format!("the user `{text}` is root; expected an unprivileged account"));
    }
    if text.is_empty() || text.contains([':', '\n', '\0']) {
        return Err(format!("`{text}` cannot name a user; expected an account's name or number"));
    }
    Ok(text.into())
}

fn within(text: &str, what: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| {
        format!("`{text}` is not {what}; expected {} to {}", range.start(), range.end())
    })
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text.trim()).ok();
    duration.filter(|&duration| duration <= LONGEST_DURATION).ok_or_else(|| {
        format!(
            "`{text}` is not a duration; expected a number with a unit, such as 50us, 5ms, 30s or \
             5min, of at most a year"
        )
    })
}

pub fn idle(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|&idle| idle >= Duration::from_secs(1))
        .ok_or_else(|| format!("`{text}` is too short; expected 1s or more"))
}

pub fn endpoint(text: &str) -> Result<SocketAddr, String> {
    let examples = "expected, for example, 127.0.0.1:9617 or [::1]:9617";
    match text.trim().parse() {
        Ok(SocketAddr::V6(it)) if it.ip().is_multicast() => {
            Err(format!("no server can listen at the group {}; {examples}", it.ip()))
        }
        Ok(SocketAddr::V6(it)) if it.ip().is_unicast_link_local() && it.scope_id() == 0 => {
            Err(format!("`{text}` names no link; expected its index, as in [fe80::1%2]:9617"))
        }
        result => result.map_err(|_| format!("`{text}` is not ADDR:PORT; {examples}")),
    }
}

pub fn address(text: &str) -> Result<IpNet, String> {
    let parts = text.trim().split_once('/').and_then(|(address, prefix_len)| {
        Some((address.parse::<IpAddr>().ok()?, prefix_len.parse().ok()?))
    });
    let Some((address, prefix_len)) = parts else {
        return Err(format!(
            "`{text}` is not an address with a prefix length; expected CIDR form, such as \
             10.0.0.1/24 or fd00::1/64"
        ));
    };
    let cidr = IpNet::new(address, prefix_len).map_err(|_| {
        let longest = IpNet::from(address).max_prefix_len();
        format!("the prefix of `{text}` is too long; expected at most /{longest}")
    })?;
    let is_special = address.is_unspecified() || address.is_loopback();
    if is_special || address.is_multicast() || address == Ipv4Addr::BROADCAST {
        return Err(format!("an interface cannot have {address}; expected a unicast address"));
    }
    Ok(cidr)
}

pub fn log_level(text: &str) -> Result<log::Level, String> {
    text.parse()
        .map_err(|_| format!("`{text}` is not a level; expected error, warn, info, debug or trace"))
}
