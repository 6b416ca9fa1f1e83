//! The pools as the device sees them: every access is checked for key, range and direction.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use ipoib_netstack::adapter::{Buffer, DeviceAddress, LKey, Region, Regions};

use crate::memory::{Mapping, PoolMemory};
use crate::soft::faults::{Addressing, Faults};
use crate::soft::random::Random;
use crate::{Error, ErrorKind};

const PAGE: usize = 4096;

/// One registered region.
struct Window {
    memory: NonNull<[u8]>,
    address: u64,
    lkey: LKey,
}

impl Window {
    /// The part of the region that `buffer` names, if the device can reach all of it.
    #[inline(always)]
    fn locate(&self, buffer: &Buffer, faults: &Faults) -> Option<NonNull<[u8]>> {
        let mask = if faults.truncated_addresses { u32::MAX.into() } else { u64::MAX };
        let start = (buffer.address.get() & mask).checked_sub(self.address)?;
        let (start, len) = (usize::try_from(start).ok()?, buffer.len as usize);
        let end = start.checked_add(len)?;
        let unmapped = |page| (start / PAGE..end.div_ceil(PAGE)).contains(&page);
        if buffer.lkey != self.lkey
            || end > self.memory.len()
            || faults.unmapped_page.is_some_and(unmapped)
        {
            return None;
        }
        // SAFETY: `start` is within the region, as just checked.
        let first = unsafe { self.memory.cast::<u8>().add(start) };
        Some(NonNull::slice_from_raw_parts(first, len))
    }

    fn region(&self) -> Region {
        Region::new(self.memory, DeviceAddress::new(self.address), self.lkey)
    }
}

/// Both pools. The adapter passes only buffers that are posted and not yet completed, which by the
/// `unsafe` promise of whoever posted them are the device's alone.
pub(super) struct Memory {
    send: Window,
    receive: Window,
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "it keeps the windows valid"))]
    pub(super) mapping: Arc<Mapping>,
}

// SAFETY: the windows point into the mapping, which moves with them and belongs to no thread.
unsafe impl Send for Memory {}

impl Memory {
    pub(super) fn register(
        source: &PoolMemory,
        send_bytes: usize,
        receive_bytes: usize,
        addressing: Addressing,
        random: &mut Random,
    ) -> Result<Self, Error> {
        let [send_address, receive_address] = place(send_bytes, receive_bytes, addressing, random)?;
        let mapping = Mapping::new(source, Mapping::len_for(send_bytes, receive_bytes))?;
        let [send, receive] = mapping.split(send_bytes, receive_bytes);
        let key = random.number() as u32 | 0x100;
        let window = |memory: NonNull<[u8]>, address: u64, key| {
            // The device's address must differ from the CPU's. They can be equal in a 32-bit process.
            let coincides = memory.cast::<u8>().addr().get() as u64 == address;
            Window { memory, address: address + 64 * u64::from(coincides), lkey: LKey::new(key) }
        };
        Ok(Self {
            send: window(send, send_address, key),
            receive: window(receive, receive_address, key ^ 0x5a00_0001),
            mapping: mapping.into(),
        })
    }

    pub(super) fn regions(&self) -> Regions {
        Regions::new(self.send.region(), self.receive.region())
    }

    /// A posted send's bytes.
    #[inline(always)]
    pub(super) fn readable(&self, buffer: &Buffer, faults: &Faults) -> Option<&[u8]> {
        // SAFETY: the range is inside the live mapping, and nobody writes a posted send.
        self.send.locate(buffer, faults).map(|range| unsafe { range.as_ref() })
    }

    /// A posted receive's bytes.
    #[inline(always)]
    pub(super) fn writable(&mut self, buffer: &Buffer, faults: &Faults) -> Option<&mut [u8]> {
        // SAFETY: the range is inside the live mapping, and nobody else touches a posted receive.
        self.receive.locate(buffer, faults).map(|mut range| unsafe { range.as_mut() })
    }
}

/// Chooses the device addresses of the send and receive pools.
fn place(
    send_bytes: usize,
    receive_bytes: usize,
    addressing: Addressing,
    random: &mut Random,
) -> Result<[u64; 2], Error> {
    // With these top bits an address is not canonical, so the CPU would fault on it.
    const HIGH: u64 = 0xda7a << 48;
    let span = |bytes: usize| (bytes as u64).saturating_add(2 * PAGE as u64) & !(PAGE as u64 - 1);
    match addressing {
        Addressing::Wide => Ok([HIGH, HIGH | 1 << 44]),
        Addressing::ScatteredIommu => {
            let half = random.below(2);
            Ok([half, 1 - half].map(|half| HIGH | half << 47 | random.below(1 << 40) << 6))
        }
        Addressing::Bits32 => {
            let receive = (1u64 << 32).checked_sub(span(receive_bytes));
            let send = receive.and_then(|receive| receive.checked_sub(span(send_bytes)));
            send.zip(receive).map(Into::into).ok_or_else(|| {
                Error::new(
                    ErrorKind::Memory,
                    "the pools cannot be registered: the adapter reaches only 4 GiB",
                    "use fewer or smaller slots",
                )
            })
        }
    }
}
