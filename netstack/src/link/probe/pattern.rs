//! The probe's datagrams, and what it means when they come back changed.

use alloc::format;

use crate::adapter::WorkError;
use crate::dma::cache::Hook;
use crate::dma::engine::incoherent;
use crate::{Error, ErrorKind, Fault};

/// What a receive buffer holds before the adapter writes it.
pub const POISON: u8 = 0xa5;
/// IEEE's type for local experiments, so that a capture shows the datagrams for what they are.
const HEADER: [u8; 4] = [0x88, 0xb5, 0, 0];

/// The pattern depends on the length, which changes each round and reaches the receiver in the
/// completion rather than through memory. So the bytes of an earlier round never pass.
fn byte(len: usize, serial: u8, position: usize) -> u8 {
    match position {
        0..4 => HEADER[position],
        4 => serial,
        _ => {
            let mixed =
                (len as u32).wrapping_mul(0x0101_0101) ^ u32::from(serial) << 16 ^ position as u32;
            (mixed.wrapping_mul(0x9e37_79b1) >> 24) as u8
        }
    }
}

pub fn write(payload: &mut [u8], serial: u8) {
    let len = payload.len();
    payload.iter_mut().enumerate().for_each(|(position, out)| *out = byte(len, serial, position));
}

pub enum Damage {
    Untouched,
    Differs { position: usize },
}

pub fn check(payload: &[u8]) -> Result<(), Damage> {
    if payload.iter().all(|&byte| byte == POISON) {
        return Err(Damage::Untouched);
    }
    let serial = payload.get(4).copied().unwrap_or_default();
    let differs = |&position: &usize| payload[position] != byte(payload.len(), serial, position);
    (0..payload.len()).find(differs).map_or(Ok(()), |position| Err(Damage::Differs { position }))
}

const USE_RAM: &str = "put the pools in ordinary RAM that the adapter can address, such as the heap, \
                       and check the IOMMU's faults in the kernel's log";

pub fn damaged(slot: usize, damage: &Damage) -> Error {
    match damage {
        Damage::Untouched => {
            cannot_write(format_args!("a receive completed, but slot {slot} did not change"))
        }
        Damage::Differs { position } => incoherent(format_args!(
            "the probe's datagram came back in slot {slot} with stale or garbage data at byte {position}"
        )),
    }
}

pub fn hook_to_blame(payload: &[u8], damage: &Damage) -> Error {
    let position = if let Damage::Differs { position } = *damage { position } else { 0 };
    // The serial number may itself be the wrong byte, and then shows only in those after it.
    let is_serial_old = payload.get(4..8) == Some(&[POISON; 4]);
    Hook::behind(&payload[if is_serial_old { 4 } else { position }..], POISON).blame()
}

pub fn cannot_write(evidence: core::fmt::Arguments<'_>) -> Error {
    Error::new(
        ErrorKind::Memory,
        format!("the adapter cannot write this memory: {evidence}"),
        USE_RAM,
    )
    .with_fault(Fault::CannotWrite)
}

/// `can_write` is what an inline send showed, if one arrived.
pub fn cannot_read(can_write: Option<bool>) -> Error {
    let verdict = match can_write {
        Some(true) => {
            "cannot read this memory, though it can write it, as happens with device memory such as an FPGA's BAR"
        }
        Some(false) => "cannot read this memory and cannot write it",
        None => "cannot read this memory",
    };
    let cause = format!(
        "the adapter {verdict}: a send from the pool failed with a {}",
        WorkError::Protection
    );
    Error::new(ErrorKind::Memory, cause, USE_RAM).with_fault(Fault::CannotRead)
}

pub fn failed(operation: &str, error: WorkError) -> Error {
    let cause = format!("the DMA probe's {operation} failed: {error}");
    Error::new(ErrorKind::Other, cause, "see the adapter's messages in the kernel's log")
}
