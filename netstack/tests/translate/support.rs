//! Recorded packets, and ways to vary them that share no code with the driver.

use ipoib_netstack::{DropReason, LinkAddress, MacAddress};

pub use crate::checks::{POISON, plain_sum, sums};

/// The Ethernet side in the recordings.
pub const MAC: MacAddress = MacAddress::new([2, 0, 0x5e, 0x10, 0, 1]);

pub fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.split_whitespace().flat_map(str::bytes).collect();
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    digits.chunks(2).map(byte).collect()
}

pub fn recordings() -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    let lines = include_str!("packets.txt").lines().filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| line.split_once(' ')).map(|(name, bytes)| (name, hex(bytes)))
}

pub fn recorded(name: &str) -> Vec<u8> {
    recordings().find(|recording| recording.0 == name).expect(name).1
}

/// The three pieces that Linux cut `name` into.
pub fn recorded_pieces(name: &str) -> Vec<Vec<u8>> {
    (0..3).map(|index| recorded(&format!("{name}-{index}"))).collect()
}

/// The lab's ib0 and ib1.
pub fn lab_address(node: usize) -> LinkAddress {
    let text = [
        "80123401 fe80000000000000 0014050000a1b201",
        "80567801 fe80000000000000 0014050000a1b211",
    ];
    LinkAddress::from_octets(hex(text[node]).try_into().unwrap())
}

/// Runs an in-place translation in a poisoned slot.
pub fn in_slot(
    packet: &[u8],
    translate: impl FnOnce(&mut [u8], usize) -> Result<usize, DropReason>,
) -> Result<Vec<u8>, DropReason> {
    let mut slot = packet.to_vec();
    slot.resize(2044, POISON);
    let len = translate(&mut slot, packet.len())?;
    Ok(slot[..len].to_vec())
}

/// What `emit` writes into a poisoned slot.
pub fn emitted(emit: impl FnOnce(&mut [u8]) -> usize) -> Vec<u8> {
    in_slot(&[], |slot, _| Ok(emit(slot))).unwrap()
}

pub fn set(packet: &mut [u8], offset: usize, value: &[u8]) {
    packet[offset..offset + value.len()].copy_from_slice(value);
}

pub fn changed(packet: &[u8], offset: usize, value: &[u8]) -> Vec<u8> {
    let mut packet = packet.to_vec();
    set(&mut packet, offset, value);
    packet
}

/// Makes the lengths and checksums of an edited packet right again.
pub fn resealed(mut packet: Vec<u8>) -> Vec<u8> {
    let len = packet.len() as u16;
    let (transport, protocol) = crate::checks::transport(&packet);
    if packet[0] >> 4 == 4 {
        set(&mut packet, 2, &len.to_be_bytes());
        set(&mut packet, 10, &[0, 0]);
        let checksum = !plain_sum(&packet[..transport]);
        set(&mut packet, 10, &checksum.to_be_bytes());
    } else {
        set(&mut packet, 4, &(len - 40).to_be_bytes());
    }
    let field = match protocol {
        6 => 16,
        17 => {
            set(&mut packet, transport + 4, &(len - transport as u16).to_be_bytes());
            6
        }
        _ => 2,
    };
    set(&mut packet, transport + field, &[0, 0]);
    let checksum = match !sums(&packet)[1] {
        0 if protocol == 17 => 0xffff,
        checksum => checksum,
    };
    set(&mut packet, transport + field, &checksum.to_be_bytes());
    packet
}

#[track_caller]
pub fn assert_sealed(packet: &[u8]) {
    assert_eq!(packet, resealed(packet.to_vec()), "a length or checksum is wrong");
}
