//! Sums, and optionally copies, whole blocks with the widest vectors that the processor has.
#![allow(unsafe_code)]

pub type Block = [u8; 64];

/// More would overflow the 32-bit sum.
pub const MOST_BLOCKS: usize = 1024;

/// Sums at most [`MOST_BLOCKS`], and copies them to `to`, which is empty or as long as `from`.
#[inline]
pub fn copy_and_sum(to: &mut [Block], from: &[Block]) -> u16 {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    if let Some(sum) = x86::avx512(to, from).or_else(|| x86::avx2(to, from)) {
        return sum;
    }
    portable(to, from)
}

fn portable(to: &mut [Block], from: &[Block]) -> u16 {
    to.copy_from_slice(&from[..to.len()]);
    smoltcp::wire::checksum::data(from.as_flattened())
}

/// Targets without SSE2, such as kernels, must not touch vector registers at all.
///
/// Each 32-bit lane sums whole words, wrapping, and their upper halves apart. What the upper halves
/// did not put into the first sum, the lower halves did.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod x86 {
    use core::arch::x86_64::*;
    use core::mem::transmute;

    use super::Block;
    use crate::translate::checksum::fold;

    cpufeatures::new!(has_avx2, "avx2");
    cpufeatures::new!(has_avx512, "avx512f", "avx512vbmi2");

    #[inline]
    pub fn avx2(to: &mut [Block], from: &[Block]) -> Option<u16> {
        // SAFETY: the processor and the operating system support AVX2.
        has_avx2::get().then(|| unsafe { with_avx2(to, from) })
    }

    /// VBMI2 is not used. It marks the processors that keep their clock speed under AVX-512.
    #[inline]
    pub fn avx512(to: &mut [Block], from: &[Block]) -> Option<u16> {
        // SAFETY: the processor and the operating system support AVX-512F.
        has_avx512::get().then(|| unsafe { with_avx512(to, from) })
    }

    /// Two loops, so that neither asks for each block whether to copy it. Each takes two blocks a
    /// turn, which halves the cost of looping.
    #[inline(always)]
    fn copy_each(to: &mut [Block], from: &[Block], mut add: impl FnMut(Block)) {
        let ((to_pairs, to_odd), (pairs, odd)) = (to.as_chunks_mut::<2>(), from.as_chunks::<2>());
        if to_pairs.is_empty() {
            pairs.iter().for_each(|pair| pair.iter().copied().for_each(&mut add));
        }
        for (to, &pair) in to_pairs.iter_mut().zip(pairs) {
            *to = pair;
            pair.into_iter().for_each(&mut add);
        }
        if let Some(&block) = odd.first() {
            to_odd.first_mut().into_iter().for_each(|to| *to = block);
            add(block);
        }
    }

    #[target_feature(enable = "avx2")]
    fn with_avx2(to: &mut [Block], from: &[Block]) -> u16 {
        let (mut whole, mut upper) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        copy_each(to, from, |block| {
            // SAFETY: the sizes are equal, and any bits are valid for both types.
            let [a, b] = unsafe { transmute::<Block, [__m256i; 2]>(block) };
            whole = _mm256_add_epi32(whole, _mm256_add_epi32(a, b));
            upper = _mm256_add_epi32(
                upper,
                _mm256_add_epi32(_mm256_srli_epi32(a, 16), _mm256_srli_epi32(b, 16)),
            );
        });
        let lanes = _mm256_add_epi32(_mm256_sub_epi32(whole, _mm256_slli_epi32(upper, 16)), upper);
        // SAFETY: as above.
        fold(unsafe { transmute::<__m256i, [u32; 8]>(lanes) }.into_iter().sum())
    }

    #[target_feature(enable = "avx512f")]
    fn with_avx512(to: &mut [Block], from: &[Block]) -> u16 {
        let (mut whole, mut upper) = (_mm512_setzero_si512(), _mm512_setzero_si512());
        copy_each(to, from, |block| {
            // SAFETY: the sizes are equal, and any bits are valid for both types.
            let words = unsafe { transmute::<Block, __m512i>(block) };
            whole = _mm512_add_epi32(whole, words);
            upper = _mm512_add_epi32(upper, _mm512_srli_epi32(words, 16));
        });
        let lanes = _mm512_add_epi32(_mm512_sub_epi32(whole, _mm512_slli_epi32(upper, 16)), upper);
        fold(_mm512_reduce_add_epi32(lanes).cast_unsigned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Width = fn(&mut [Block], &[Block]) -> Option<u16>;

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
            let expected =
                words.fold(0, |sum, &word| super::super::add(sum, u16::from_be_bytes(word)));
            for width in widths {
                let mut to = vec![[0; 64]; from.len()];
                let Some(sum) = width(&mut to, &from) else { continue };
                assert_eq!((sum, width(&mut [], &from)), (expected, Some(expected)));
                assert!(to == from);
            }
        }
    }
}
