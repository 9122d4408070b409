//! What happens to scores before the softmax: the soft cap, the biases, and the hiding of tokens.

use std::f32::consts::LOG2_E;

use packmat_simd::{Extras, Kernel, Simd};

use super::block::{Row, Scores};
use super::cache::PAGE_TOKENS;
use super::step::Step;
use crate::activation::vector::tanh_of;
use crate::ranges::overlap;
use crate::slices::combine;

impl Step<'_> {
    /// Afterwards, the scores count in powers of two, and are minus infinity for all tokens of the page
    /// that their row does not see. The `addends` are for capped scores.
    pub(super) fn adjust(&self, scores: &mut Scores, addends: Option<&[f32; PAGE_TOKENS]>) {
        let page = self.first..self.first + PAGE_TOKENS;
        let is_padding = self.operands.attention.mask.is_padding;
        let is_plain = overlap(&self.block.plain, &page) == page
            && is_padding.is_none_or(|is_padding| !is_padding[page].contains(&true));
        if !is_plain {
            self.operands.attention.target.run(Adjust {
                step: self,
                addends: addends.unwrap_or(&[0.0; _]),
                scores,
            });
        }
    }
}

struct Adjust<'a> {
    step: &'a Step<'a>,
    addends: &'a [f32; PAGE_TOKENS],
    scores: &'a mut Scores,
}

impl Kernel for Adjust<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { step, addends, scores } = self;
        let attention = &step.operands.attention;
        let page = step.first..step.first + PAGE_TOKENS;
        let places = std::array::from_fn::<_, PAGE_TOKENS, _>(|place| place as f32);
        for (row, scores) in step.block.rows.iter().zip(&mut scores.0) {
            let seen = overlap(&row.seen, &page);
            if let Some(cap) = attention.soft_cap {
                combine(
                    s,
                    scores,
                    addends,
                    #[inline(always)]
                    |score, addend| s.mul_add(tanh_of(s, score), s.splat(cap * LOG2_E), addend),
                );
            }
            if !seen.is_empty() {
                add_biases(s, step, row, &places, scores);
                let is_padding =
                    attention.mask.is_padding.map_or(&[][..], |all| &all[seen.clone()]);
                for (score, &is_padding) in
                    scores[seen.start - page.start..].iter_mut().zip(is_padding)
                {
                    *score = if is_padding { f32::NEG_INFINITY } else { *score };
                }
            }
            let [start, end] = [seen.start, seen.end].map(|token| (token - page.start) as f32);
            combine(
                s,
                scores,
                &places,
                #[inline(always)]
                |score, place| {
                    let is_seen = s.xor(s.less(place, s.splat(start)), s.less(place, s.splat(end)));
                    s.as_f32(s.select(is_seen, s.as_int(score), hidden(s)))
                },
            );
        }
    }
}

#[inline(always)]
fn hidden<S: Simd>(s: S) -> S::Int {
    s.as_int(s.splat(f32::NEG_INFINITY))
}

#[inline(always)]
fn add_biases<S: Simd>(
    s: S,
    step: &Step<'_>,
    row: &Row,
    places: &[f32; PAGE_TOKENS],
    scores: &mut [f32; PAGE_TOKENS],
) {
    let attention = &step.operands.attention;
    if let Some((mask, mask_row)) = attention.mask.additive.zip(row.biases) {
        let slope = s.splat(attention.slopes.map_or(1.0, |slopes| slopes[row.head]) * LOG2_E);
        let mut biases = [0.0; PAGE_TOKENS];
        let len = PAGE_TOKENS.min(step.operands.shape.tokens - step.first);
        mask.lines().past(step.first).widen(s, mask_row, 1.0, &mut biases[..len]);
        combine(
            s,
            scores,
            &biases,
            #[inline(always)]
            |score, bias| {
                // A hidden token stays so, whatever its score and the slope are.
                let is_hidden = s.less(bias, s.splat(f32::MIN));
                s.as_f32(s.select(is_hidden, hidden(s), s.as_int(s.mul_add(bias, slope, score))))
            },
        );
    } else if let Some(slopes) = attention.distance_slopes() {
        let own_place = (step.operands.position(row.query) as f64 - step.first as f64) as f32;
        let slope = s.splat(-slopes[row.head] * LOG2_E);
        combine(
            s,
            scores,
            places,
            #[inline(always)]
            |score, place| s.mul_add(s.abs(s.sub(place, s.splat(own_place))), slope, score),
        );
    }
}
