//! InfiniBand's numeric identifiers and keys.

use alloc::format;
use core::{fmt, str::FromStr};

use crate::{Error, ErrorKind};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal, $mask:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name($inner);

        impl $name {
            /// Wraps a value, dropping any bits that the field does not have.
            pub const fn new(value: $inner) -> Self {
                Self(value & $mask)
            }

            /// The value as a number.
            pub const fn get(self) -> $inner {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }
    };
}

number!(
    /// A local identifier: a port's or a group's address within the subnet.
    Lid(u16), "{}", u16::MAX
);
number!(
    /// A queue pair number, 24 bits.
    Qpn(u32), "{:#08x}", 0x00ff_ffff
);
number!(
    /// A partition key. The top bit marks a full member.
    PKey(u16), "{:#06x}", u16::MAX
);
number!(
    /// A queue key, which a datagram must carry for its receiver to accept it.
    QKey(u32), "{:#010x}", u32::MAX
);
number!(
    /// A port's permanent identifier.
    Guid(u64), "{:#018x}", u64::MAX
);

impl Lid {
    /// Whether this is a group's LID.
    pub const fn is_multicast(self) -> bool {
        self.0 >= 0xc000 && self.0 != 0xffff
    }

    /// Whether this can be a port's LID.
    pub const fn is_unicast(self) -> bool {
        self.0 != 0 && self.0 < 0xc000
    }
}

impl Qpn {
    /// The destination of every multicast packet.
    pub const MULTICAST: Self = Self(0x00ff_ffff);
    /// Where subnet administration packets go.
    pub const MANAGEMENT: Self = Self(1);
}

impl QKey {
    /// The key of [`Qpn::MANAGEMENT`].
    pub const MANAGEMENT: Self = Self(0x8001_0000);
}

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);
    const FULL_MEMBER: u16 = 0x8000;

    /// The same partition with the full-member bit set, as MGIDs carry it.
    pub const fn as_full_member(self) -> Self {
        Self(self.0 | Self::FULL_MEMBER)
    }

    /// Whether the holder may talk to limited members too.
    pub const fn is_full_member(self) -> bool {
        self.0 & Self::FULL_MEMBER != 0
    }

    /// False for 0x0000 and 0x8000, which mark an empty table entry.
    pub const fn is_valid(self) -> bool {
        self.0 & !Self::FULL_MEMBER != 0
    }

    /// Whether both keys name one partition.
    pub const fn same_partition(self, other: Self) -> bool {
        self.as_full_member().0 == other.as_full_member().0
    }
}

/// Unlike `from_str_radix`, refuses a sign and takes an optional `0x`.
fn parse_hex(text: &str) -> Option<u64> {
    let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")).unwrap_or(text);
    let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    plain.then(|| u64::from_str_radix(digits, 16).ok())?
}

/// Hexadecimal, with or without `0x`.
impl FromStr for PKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let value = parse_hex(text.trim()).and_then(|value| u16::try_from(value).ok());
        value.map(Self).filter(|pkey| pkey.is_valid()).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("`{text}` is not a P_Key"),
                "expected up to four hex digits other than 0x0000 and 0x8000, such as 0x8001",
            )
        })
    }
}

/// As ibstat (`0x0002c903000b6521`), sysfs (`0002:c903:000b:6521`) or `ip link` (eight pairs) print it.
impl FromStr for Guid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let groups = text.trim().split(':');
        let value = match groups.clone().count() {
            1 => parse_hex(text.trim()),
            count @ (4 | 8) => groups.map(parse_hex).try_fold(0u64, |value, group| {
                let bits = 64 / count;
                group.filter(|group| group >> bits == 0).map(|group| value << bits | group)
            }),
            _ => None,
        };
        value.filter(|&value| value != 0).map(Self).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("`{text}` is not a GUID"),
                "expected 16 hex digits, not all zero, such as 0x0002c903000b6521 or 0002:c903:000b:6521",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guids_read_as_the_usual_tools_print_them() {
        for text in [
            "0x0002c903000b6521",
            "0X0002C903000B6521",
            "0x2c903000b6521",
            "0002c903000b6521",
            "0002:c903:000b:6521",
            "00:02:c9:03:00:0b:65:21",
        ] {
            assert_eq!(text.parse(), Ok(Guid::new(0x0002_c903_000b_6521)), "{text}");
        }
        for text in ["", "0", "+1", "0x", "1:2:3", "10002:c903:000b:6521", "0x10002c903000b6521"] {
            assert!(text.parse::<Guid>().is_err(), "{text}");
        }
    }

    #[test]
    fn pkeys_are_hex_and_never_the_empty_key() {
        assert_eq!("0x7FFF".parse(), Ok(PKey::new(0x7fff)));
        assert_eq!("8001".parse(), Ok(PKey::new(0x8001)));
        for text in ["0", "0x8000", "0x10001", "-1", "key"] {
            assert!(text.parse::<PKey>().is_err(), "{text}");
        }
    }
}
