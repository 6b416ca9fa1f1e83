//! Sums, and optionally copies, whole blocks with the widest vectors that the processor has.
//!
//! There is one loop, in safe code that the compiler vectorises. It is compiled once for each width.
#![allow(unsafe_code)]

pub type Block = [u8; 64];

/// More would overflow a 32-bit lane, or the sum of all lanes.
pub const MOST_BLOCKS: usize = 1024;

/// The sum of the 16-bit words in the processor's byte order. `to` is empty or as long as `from`.
#[inline(always)]
fn portable(to: &mut [Block], from: &[Block]) -> u32 {
    const LANES: usize = size_of::<Block>() / 4;
    let (mut whole, mut upper) = ([0u32; LANES], [0u32; LANES]);
    let mut add = |block: &Block| {
        for (lane, word) in block.as_chunks::<4>().0.iter().enumerate() {
            let word = u32::from_ne_bytes(*word);
            whole[lane] = whole[lane].wrapping_add(word);
            upper[lane] += word >> 16;
        }
    };
    if to.is_empty() {
        from.iter().for_each(add);
    } else {
        for (to, &block) in to.iter_mut().zip(from) {
            *to = block;
            add(&block);
        }
    }
    // What the upper halves did not put into a lane, the lower halves did.
    let total = |lanes: [u32; LANES]| lanes.into_iter().fold(0, u32::wrapping_add);
    let upper = total(upper);
    total(whole).wrapping_sub(upper << 16) + upper
}

/// Targets without SSE2, such as kernels, must not touch vector registers at all.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod x86 {
    use super::{Block, portable};

    cpufeatures::new!(has_avx2, "avx2");
    cpufeatures::new!(has_avx512, "avx512f", "avx512vbmi2");

    #[target_feature(enable = "avx2")]
    fn with_avx2(to: &mut [Block], from: &[Block]) -> u32 {
        portable(to, from)
    }

    #[target_feature(enable = "avx512f")]
    fn with_avx512(to: &mut [Block], from: &[Block]) -> u32 {
        portable(to, from)
    }

    #[inline]
    pub fn avx2(to: &mut [Block], from: &[Block]) -> Option<u32> {
        // SAFETY: the processor and the operating system support AVX2.
        has_avx2::get().then(|| unsafe { with_avx2(to, from) })
    }

    /// VBMI2 is not used. It marks the processors that keep their clock speed under AVX-512.
    #[inline]
    pub fn avx512(to: &mut [Block], from: &[Block]) -> Option<u32> {
        // SAFETY: the processor and the operating system support AVX-512F.
        has_avx512::get().then(|| unsafe { with_avx512(to, from) })
    }
}

/// As [`portable`], for at most [`MOST_BLOCKS`].
#[inline]
pub fn copy_and_sum(to: &mut [Block], from: &[Block]) -> u32 {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    if let Some(sum) = x86::avx512(to, from).or_else(|| x86::avx2(to, from)) {
        return sum;
    }
    portable(to, from)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Width = fn(&mut [Block], &[Block]) -> Option<u32>;

    #[test]
    fn every_width_agrees_with_a_word_at_a_time() {
        let widths: &[Width] = &[
            |to, from| Some(portable(to, from)),
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            x86::avx2,
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            x86::avx512,
        ];
        let mixed =
            |block: usize| core::array::from_fn(|byte| ((block * 64 + byte).pow(2) % 251) as u8);
        for from in [vec![[0xff; 64]; MOST_BLOCKS], (0..31).map(mixed).collect(), vec![]] {
            let words = from.as_flattened().as_chunks::<2>().0.iter();
            let expected: u32 = words.map(|&word| u32::from(u16::from_ne_bytes(word))).sum();
            for width in widths {
                let mut to = vec![[0; 64]; from.len()];
                let Some(sum) = width(&mut to, &from) else { continue };
                assert_eq!((sum, width(&mut [], &from)), (expected, Some(expected)));
                assert!(to == from);
            }
        }
    }
}
