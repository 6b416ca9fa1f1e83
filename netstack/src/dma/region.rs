//! Registered memory, as the CPU and as the device address it.

use core::ptr::NonNull;

/// An address as the adapter sees it. It is never a CPU pointer, though it may have the same value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceAddress(u64);

impl DeviceAddress {
    /// Wraps an address that the adapter's registration gave.
    pub const fn new(address: u64) -> Self {
        Self(address)
    }

    /// The value for a work request.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The address `bytes` further on.
    pub const fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }
}

/// The key under which the adapter knows a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LKey(u32);

impl LKey {
    /// Wraps a key that the adapter's registration gave.
    pub const fn new(key: u32) -> Self {
        Self(key)
    }

    /// The value for a work request.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// A registered range of memory. It only describes: [`Adapter`](super::contract::Adapter) vouches for it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Region {
    /// Where the CPU finds it.
    pub memory: NonNull<[u8]>,
    /// Where the adapter finds its first byte. The rest follow without a gap.
    pub address: DeviceAddress,
    /// The key to post with it.
    pub lkey: LKey,
}

impl Region {
    /// Describes a region.
    pub const fn new(memory: NonNull<[u8]>, address: DeviceAddress, lkey: LKey) -> Self {
        Self { memory, address, lkey }
    }

    /// The first `len` bytes and the rest, if it is that long.
    pub(super) fn split(self, len: usize) -> Option<(Self, Self)> {
        let (start, rest_len) = (self.memory.cast::<u8>(), self.memory.len().checked_sub(len)?);
        let rest = NonNull::new(start.as_ptr().wrapping_add(len))?;
        Some((
            Self::new(NonNull::slice_from_raw_parts(start, len), self.address, self.lkey),
            Self::new(
                NonNull::slice_from_raw_parts(rest, rest_len),
                self.address.offset(len),
                self.lkey,
            ),
        ))
    }
}

/// The memory of a link's two pools.
#[derive(Debug)]
#[non_exhaustive]
pub struct Regions {
    /// The adapter only reads this one.
    pub send: Region,
    /// The adapter writes this one.
    pub receive: Region,
}

impl Regions {
    /// Pairs two regions.
    pub const fn new(send: Region, receive: Region) -> Self {
        Self { send, receive }
    }
}
