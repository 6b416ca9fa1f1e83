//! Sums, and optionally copies, bytes with the widest vectors that the processor has.
#![allow(unsafe_code)]

type Block = [u8; 64];

/// The shortest input.
pub const LEAST_LEN: usize = size_of::<Block>();
/// More would overflow the 32-bit sum.
pub const MOST_LEN: usize = 1 << 16;

/// Sums `from`, whose length is even and within the two limits. If it `COPIES`, `to` is as long.
#[inline(always)]
pub fn copy_and_sum<const COPIES: bool>(to: &mut [u8], from: &[u8]) -> u16 {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    if let Some(sum) = x86::avx512::<COPIES>(to, from) {
        return sum;
    } else if let Some(sum) = x86::avx2::<COPIES>(to, from) {
        return sum;
    }
    portable::<COPIES>(to, from)
}

fn portable<const COPIES: bool>(to: &mut [u8], from: &[u8]) -> u16 {
    if COPIES {
        to.copy_from_slice(from);
    }
    smoltcp::wire::checksum::data(from)
}

/// Targets without SSE2, such as kernels, must not touch vector registers at all.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod x86 {
    use core::arch::x86_64::*;
    use core::mem::transmute;

    use super::Block;
    use crate::translate::checksum::fold;

    cpufeatures::new!(has_avx2, "avx2");
    cpufeatures::new!(has_avx512, "avx512f", "avx512vbmi2");

    /// Blocks in one turn of a loop. It leaves few over of a full segment, at each usual MTU.
    const GROUP: usize = 10;
    /// The block at offset `n` keeps the last `n` bytes of another.
    static KEEP_LAST: [Block; 2] = [[0; 64], [0xff; 64]];

    #[inline(always)]
    pub fn avx2<const COPIES: bool>(to: &mut [u8], from: &[u8]) -> Option<u16> {
        // SAFETY: the processor and the operating system support AVX2.
        if has_avx2::get() { Some(unsafe { with_avx2::<COPIES>(to, from) }) } else { None }
    }

    /// VBMI2 is not used. It marks the processors that keep their clock speed under AVX-512.
    #[inline(always)]
    pub fn avx512<const COPIES: bool>(to: &mut [u8], from: &[u8]) -> Option<u16> {
        // SAFETY: the processor and the operating system support AVX-512F.
        if has_avx512::get() { Some(unsafe { with_avx512::<COPIES>(to, from) }) } else { None }
    }

    /// Gives `add` each whole block, and then the last 64 bytes with those that it has had blanked.
    /// `add` returns its block, from its registers, or the compiler would make a second pass to copy.
    #[inline(always)]
    fn copy_each<const COPIES: bool>(
        to: &mut [u8],
        from: &[u8],
        mut add: impl FnMut(Block) -> Block,
    ) {
        let to = &mut to[..if COPIES { from.len() } else { 0 }];
        let (blocks, rest) = from.as_chunks::<64>();
        let (groups, others) = blocks.as_chunks::<GROUP>();
        let (to_groups, to_others) = to.as_chunks_mut::<64>().0.as_chunks_mut::<GROUP>();
        if COPIES {
            for (to, group) in to_groups.iter_mut().zip(groups) {
                for index in 0..GROUP {
                    to[index] = add(group[index]);
                }
            }
            to_others.iter_mut().zip(others).for_each(|(to, &block)| *to = add(block));
        } else {
            for group in groups {
                for &block in group {
                    add(block);
                }
            }
            others.iter().for_each(|&block| _ = add(block));
        }
        let last: Block = *from.last_chunk().expect("a block or more");
        to.last_chunk_mut().into_iter().for_each(|to| *to = last);
        let keep = &KEEP_LAST.as_flattened()[rest.len()..][..64];
        add(core::array::from_fn(|index| last[index] & keep[index]));
    }

    /// One instruction adds neighbouring words into a 32-bit lane, but only signed ones. So each is
    /// first lowered by 2^15, which the end makes up for.
    #[target_feature(enable = "avx2")]
    fn with_avx2<const COPIES: bool>(to: &mut [u8], from: &[u8]) -> u16 {
        let (mut lanes, signs) = (_mm256_setzero_si256(), _mm256_set1_epi16(i16::MIN));
        copy_each::<COPIES>(to, from, |block| {
            // SAFETY: the sizes are equal, and any bits are valid for both types.
            let [a, b] = unsafe { transmute::<Block, [__m256i; 2]>(block) };
            let pairs =
                |words| _mm256_madd_epi16(_mm256_xor_si256(words, signs), _mm256_set1_epi16(1));
            lanes = _mm256_add_epi32(lanes, _mm256_add_epi32(pairs(a), pairs(b)));
            // SAFETY: as above.
            unsafe { transmute::<[__m256i; 2], Block>([a, b]) }
        });
        let lowered = ((from.len() / 64 + 1) * 32) << 15;
        // SAFETY: as above.
        let lanes = unsafe { transmute::<__m256i, [u32; 8]>(lanes) };
        fold(lanes.into_iter().fold(lowered as u32, u32::wrapping_add))
    }

    /// Each 32-bit lane sums whole words, wrapping, and their upper halves apart. What the upper
    /// halves did not put into the first sum, the lower halves did.
    #[target_feature(enable = "avx512f")]
    fn with_avx512<const COPIES: bool>(to: &mut [u8], from: &[u8]) -> u16 {
        let (mut whole, mut upper) = (_mm512_setzero_si512(), _mm512_setzero_si512());
        copy_each::<COPIES>(to, from, |block| {
            // SAFETY: the sizes are equal, and any bits are valid for both types.
            let words = unsafe { transmute::<Block, __m512i>(block) };
            whole = _mm512_add_epi32(whole, words);
            upper = _mm512_add_epi32(upper, _mm512_srli_epi32(words, 16));
            // SAFETY: as above.
            unsafe { transmute::<__m512i, Block>(words) }
        });
        let lanes = _mm512_add_epi32(_mm512_sub_epi32(whole, _mm512_slli_epi32(upper, 16)), upper);
        fold(_mm512_reduce_add_epi32(lanes).cast_unsigned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Width = fn(&mut [u8], &[u8]) -> Option<u16>;

    #[test]
    fn every_width_agrees_with_a_word_at_a_time() {
        let widths: &[[Width; 2]] = &[
            [
                |to, from| Some(portable::<true>(to, from)),
                |to, from| Some(portable::<false>(to, from)),
            ],
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            [x86::avx2::<true>, x86::avx2::<false>],
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            [x86::avx512::<true>, x86::avx512::<false>],
        ];
        let mixed = |len: usize| (0..len).map(|byte| (byte.pow(2) % 251) as u8).collect();
        let extremes = [vec![0xff; MOST_LEN], vec![0; MOST_LEN]];
        for from in (LEAST_LEN..800).step_by(2).map(mixed).chain(extremes) {
            let words = from.as_chunks::<2>().0.iter();
            let expected =
                words.fold(0, |sum, &word| super::super::add(sum, u16::from_be_bytes(word)));
            for [copy, sum] in widths {
                let mut to = vec![1; from.len()];
                let Some(copied) = copy(&mut to, &from) else { continue };
                assert_eq!((copied, sum(&mut [], &from)), (expected, Some(expected)));
                assert!(to == from);
            }
        }
    }
}
