//! Does the work that is left on a frame, for a recipient on this host that cannot.

use ipoib_netstack::DropReason;
use ipoib_netstack::internal::translate::split::{Split, finish_checksum};
use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::internal::wire::ip::MAX_LEN;
use ipoib_netstack::internal::wire::virtio::Offload;

/// Linux cuts no finer than 48 bytes. Without a limit, one frame could take a whole second.
pub const MOST_PIECES: usize = 1500;

/// Gives `take` each piece in turn, while it returns true. `room` is longer than any frame.
#[cold]
pub fn in_plain_frames(
    frame: &[u8],
    offload: &Offload,
    room: &mut [u8],
    mut take: impl FnMut(&[u8]) -> bool,
) -> Result<bool, DropReason> {
    let (_, header_len) = EthernetHeader::parse(frame)?;
    let Some(split) = Split::offloaded(&frame[header_len..], offload, MAX_LEN).transpose()? else {
        let copy = room.get_mut(..frame.len()).ok_or(DropReason::TooBig)?;
        copy.copy_from_slice(frame);
        if let Some((start, offset)) = offload.checksum_behind(0)? {
            finish_checksum(copy, start, offset)?;
        }
        return Ok(take(copy));
    };
    if split.count() > MOST_PIECES {
        return Err(DropReason::MalformedOffload);
    }
    room[..header_len].copy_from_slice(&frame[..header_len]);
    Ok((0..split.count()).all(|index| {
        let len = split.write(&frame[header_len..], index, &mut room[header_len..]);
        take(&room[..header_len + len])
    }))
}
