//! Interface names and addresses as a user writes them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

/// A name that Linux accepts for an interface, and takes literally.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceName(String);

impl InterfaceName {
    const MAX_LEN: usize = libc::IFNAMSIZ - 1;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for InterfaceName {
    fn default() -> Self {
        Self("ib0".into())
    }
}

impl FromStr for InterfaceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The kernel would replace `%d` with a number of its choice.
        let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"/:%".contains(&byte);
        let is_reserved = matches!(text, "." | ".." | "all" | "default");
        if (1..=Self::MAX_LEN).contains(&text.len()) && text.bytes().all(is_allowed) && !is_reserved
        {
            return Ok(Self(text.into()));
        }
        Err(format!(
            "`{text}` is not an interface name; expected 1 to {} characters with no space, `/`, \
             `:` or `%`, such as ib0",
            Self::MAX_LEN
        ))
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An interface's address, with the length of its network's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cidr {
    pub address: IpAddr,
    pub prefix_len: u8,
}

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.trim().split_once('/').and_then(|(address, prefix_len)| {
            Some(Self { address: address.parse().ok()?, prefix_len: prefix_len.parse().ok()? })
        });
        let Some(cidr @ Self { address, prefix_len }) = parsed else {
            return Err(format!(
                "`{text}` is not an address with a prefix length; expected CIDR form, such as \
                 10.0.0.1/24 or fd00::1/64"
            ));
        };
        let longest = if address.is_ipv4() { 32 } else { 128 };
        if prefix_len > longest {
            return Err(format!("the prefix of `{text}` is too long; expected at most /{longest}"));
        }
        let is_broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
        if address.is_multicast()
            || address.is_unspecified()
            || address.is_loopback()
            || is_broadcast
        {
            return Err(format!("an interface cannot have {address}; expected a unicast address"));
        }
        Ok(cidr)
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix_len)
    }
}
