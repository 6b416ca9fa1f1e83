//! Large copies into and out of a ring, done as a device does them: through memory, and in order.
//!
//! An ordinary store must first take its line out of the reader's cache, which between distant cores
//! costs several times as much as the copy. A streaming store does not.
#![allow(unsafe_code)]

#[cfg(not(target_arch = "x86_64"))]
pub use portable::*;
#[cfg(target_arch = "x86_64")]
pub use x86::*;

/// Nothing suits, so the ring makes ordinary copies.
#[cfg(not(target_arch = "x86_64"))]
mod portable {
    pub fn suits(_: usize) -> bool {
        false
    }

    pub unsafe fn stream(_: *mut u8, _: &[[u8; 8]], _: &[u8]) {
        unreachable!()
    }

    pub fn finish() {}

    pub unsafe fn copy(_: *const u8, _: *mut u8, _: usize) {
        unreachable!()
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    /// For shorter payloads, the wait for memory would cost more than it saves.
    const LEAST_LEN: usize = 512;

    /// Whether [`stream`] and [`copy`] can be used for a payload.
    #[inline(always)]
    pub fn suits(len: usize) -> bool {
        len >= LEAST_LEN && is_x86_feature_detected!("avx")
    }

    /// Writes `header`, then `payload`, then zeros up to a multiple of 8 bytes.
    ///
    /// # Safety
    ///
    /// The payload [`suits`]. `to` is aligned to 8 bytes, and valid for all of that.
    /// This thread calls [`finish`] before anyone else is told of those bytes, or it uses them.
    #[target_feature(enable = "avx")]
    pub unsafe fn stream(mut to: *mut u8, header: &[[u8; 8]], payload: &[u8]) {
        let to_boundary = (to.addr() + size_of_val(header)).wrapping_neg() % 32;
        let (head, rest) = payload.split_at(to_boundary);
        let (groups, rest) = rest.as_chunks::<256>();
        let (vectors, rest) = rest.as_chunks::<32>();
        let (words, odd) = rest.as_chunks::<8>();
        let put_word = |to: &mut *mut u8, word: &[u8; 8]| {
            // SAFETY: the parts follow each other in the caller's range.
            unsafe { _mm_stream_si64(to.cast(), i64::from_ne_bytes(*word)) };
            *to = to.wrapping_add(8);
        };
        let put_vector = |to: &mut *mut u8, vector: &[u8; 32]| {
            // SAFETY: the same, and `head` has brought `to` to a multiple of 32.
            unsafe { _mm256_stream_si256(to.cast(), _mm256_loadu_si256(vector.as_ptr().cast())) };
            *to = to.wrapping_add(32);
        };
        header.iter().for_each(|word| put_word(&mut to, word));
        head.as_chunks().0.iter().for_each(|word| put_word(&mut to, word));
        for group in groups {
            // SAFETY: as for `put_vector`, eight times. That spends an instruction on each address.
            unsafe {
                asm!(
                    ".irp at, 0, 32, 64, 96, 128, 160, 192, 224",
                    r"vmovdqu {vector}, [{from} + \at]",
                    r"vmovntdq [{to} + \at], {vector}",
                    ".endr",
                    from = in(reg) group.as_ptr(),
                    to = in(reg) to,
                    vector = out(ymm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
            to = to.wrapping_add(group.len());
        }
        vectors.iter().for_each(|vector| put_vector(&mut to, vector));
        words.iter().for_each(|word| put_word(&mut to, word));
        if let Some(&last) = payload.last_chunk::<8>().filter(|_| !odd.is_empty()) {
            put_word(&mut to, &(u64::from_le_bytes(last) >> (64 - 8 * odd.len())).to_le_bytes());
        }
    }

    /// Puts streaming stores before all later ones.
    #[inline(always)]
    pub fn finish() {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_sfence() };
    }

    /// Copies with ordinary stores, from first byte to last, which the processor reads ahead of. The
    /// C library starts at either end, and a profile cannot tell its callers apart.
    ///
    /// # Safety
    ///
    /// `len` [`suits`], both ranges are valid for as many bytes, and they do not overlap.
    #[target_feature(enable = "avx")]
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: each offset below is at most `len - 32`.
        let vector = |offset: usize| unsafe {
            _mm256_storeu_si256(to.add(offset).cast(), _mm256_loadu_si256(from.add(offset).cast()));
        };
        let group = |start: usize| (0..8).for_each(|index| vector(start + 32 * index));
        // A store that straddles two lines costs as much as two.
        let (mut start, last) = (to.addr().wrapping_neg() % 32, len - 256);
        vector(0);
        while start < last {
            group(start);
            start += 256;
        }
        group(last);
    }
}
