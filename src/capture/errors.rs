//! What is wrong with a capture that cannot be read, and what to do about it.

use std::borrow::Cow;
use std::io;

use crate::{Error, ErrorKind};

/// How pcap in microseconds, pcap in nanoseconds and pcapng start, in either byte order.
const MAGICS: [u32; 3] = [0xa1b2_c3d4, 0xa1b2_3c4d, pcap_parser::SHB_MAGIC];

pub(super) fn has_magic(start: &[u8]) -> bool {
    let mut forms = MAGICS.iter().flat_map(|magic| [magic.to_be_bytes(), magic.to_le_bytes()]);
    forms.any(|magic| start.starts_with(&magic))
}

/// Refuses a length before anything is read or allocated for it.
pub(super) fn checked_len(claimed: u32, limit: usize, offset: u64) -> Result<usize, Error> {
    if claimed as usize <= limit {
        return Ok(claimed as usize);
    }
    Err(damaged(offset, &format!("claims {claimed} bytes, and the limit is {limit}")))
}

pub(super) fn damaged(offset: u64, fault: &str) -> Error {
    refuse(
        format!("the record at byte {offset} {fault}"),
        "the capture is damaged there: copy it again, or repair it with pcapfix",
    )
}

/// For a stream whose first bytes, `start`, are no whole file header.
pub(super) fn not_a_capture(start: &[u8]) -> Error {
    const COMPRESSORS: [(&[u8], &str, &str); 5] = [
        (b"\x28\xb5\x2f\xfd", "zstd", "zstd -dc"),
        (b"\xfd7zXZ", "xz", "xz -dc"),
        (b"BZh", "bzip2", "bzip2 -dc"),
        (b"\x04\x22\x4d\x18", "lz4", "lz4 -dc"),
        (b"PK\x03\x04", "zip", "unzip -p"),
    ];
    if start.is_empty() {
        return refuse("the capture is empty", "expected a pcap or pcapng file");
    }
    if has_magic(start) {
        return cut_in_header();
    }
    match COMPRESSORS.iter().find(|(magic, ..)| start.starts_with(magic)) {
        Some((_, name, command)) => refuse(
            format!("the file is compressed with {name}, and only gzip is read directly"),
            format!("pipe it in through `{command}`"),
        ),
        None => refuse(
            format!(
                "this is not a pcap or pcapng file (it starts with \"{}\")",
                start[..start.len().min(8)].escape_ascii()
            ),
            "if Wireshark can open it, convert it with `editcap -F pcapng`",
        ),
    }
}

pub(super) fn cut_in_header() -> Error {
    refuse("the capture is cut off inside its file header", "copy or record it again")
}

pub(crate) fn unreadable(error: io::Error) -> Error {
    // This is how flate2 reports a bad header, block or checksum.
    if error.kind() == io::ErrorKind::InvalidInput && error.raw_os_error().is_none() {
        return refuse(format!("the gzip data is damaged: {error}"), "copy the file again");
    }
    refuse(format!("cannot read the capture: {error}"), "check that it is a readable file")
        .with_source(error)
}

fn refuse(cause: impl Into<Cow<'static, str>>, remedy: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidInput, cause, remedy)
}
