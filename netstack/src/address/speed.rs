//! MTUs and rates, which InfiniBand carries as codes.

use core::fmt;

/// The largest payload of one InfiniBand packet. The IP MTU is four bytes less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u32);

impl Mtu {
    /// The usual MTU of a broadcast group.
    pub const BYTES_2048: Self = Self(2048);
    /// The largest MTU that InfiniBand has.
    pub const BYTES_4096: Self = Self(4096);
    /// The largest MTU that Omni-Path has. No link carries more than InfiniBand's.
    const OMNI_PATH: Self = Self(10240);
    /// Holds a whole connected-mode message. Only replay's stand-in for a port has it.
    pub(crate) const REASSEMBLED: Self = Self(65536);

    /// From the code in a port's attributes or an SA record: 1 to 5 are 256 to 4096 bytes.
    pub const fn from_code(code: u8) -> Option<Self> {
        match code {
            1..=5 => Some(Self(128 << code)),
            _ => None,
        }
    }

    /// As [`Mtu::from_code`], with the two codes that Omni-Path adds.
    pub(crate) const fn from_record(code: u8) -> Option<Self> {
        match code {
            6 => Some(Self(8192)),
            7 => Some(Self::OMNI_PATH),
            _ => Self::from_code(code),
        }
    }

    /// The code in a port's attributes or an SA record.
    pub const fn code(self) -> u8 {
        match self {
            Self::OMNI_PATH => 7,
            _ => (self.0.trailing_zeros() - 7) as u8,
        }
    }

    /// The size in bytes.
    pub const fn bytes(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A link rate, as the code in an SA record. Codes are not ordered by speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rate(u8);

/// In Mb/s, from code 2 on.
const RATES: [u32; 23] = [
    2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_000, 56_000, 112_000,
    168_000, 25_000, 100_000, 200_000, 300_000, 28_000, 50_000, 400_000, 600_000, 800_000,
    1_200_000,
];

impl Rate {
    /// From the six-bit code. Code 0 stands for the port's own rate.
    pub const fn from_code(code: u8) -> Self {
        Self(code & 0x3f)
    }

    /// The rate of that many Mb/s, if it has a code.
    pub fn from_megabits(megabits: u32) -> Option<Self> {
        RATES.iter().position(|&rate| rate == megabits).map(|index| Self(index as u8 + 2))
    }

    /// The six-bit code.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// In Mb/s, if the code is a known one.
    pub fn megabits(self) -> Option<u32> {
        RATES.get(usize::from(self.0).checked_sub(2)?).copied()
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.megabits() {
            Some(rate) if rate % 1000 == 0 => write!(f, "{} Gb/s", rate / 1000),
            Some(rate) => write!(f, "{}.{} Gb/s", rate / 1000, rate % 1000 / 100),
            None => write!(f, "unknown (code {})", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_those_of_libibverbs() {
        for (code, text) in [(2, "2.5 Gb/s"), (5, "5 Gb/s"), (7, "40 Gb/s"), (16, "100 Gb/s")] {
            assert_eq!(Rate::from_code(code).to_string(), text);
        }
        assert_eq!(Mtu::from_code(4).map(Mtu::bytes), Some(2048));
        assert_eq!(Mtu::BYTES_4096.code(), 5);
        assert_eq!(Mtu::from_code(6), None);
    }
}
