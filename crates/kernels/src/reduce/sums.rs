//! The built-in reductions: three kinds of term, times three ways of adding.

use std::marker::PhantomData;

use packmat_simd::{MAX_LANES, Simd};

use super::Reduction;

/// What is added up: one factor, or the product of two.
pub(super) trait Factors<const N: usize> {
    fn factors<V: Copy>(values: [V; N]) -> (V, Option<V>);
}

pub(super) trait Term: Factors<1> + Default {}

#[derive(Default)]
pub(super) struct Values;
#[derive(Default)]
pub(super) struct Squares;
pub(super) struct Products;

impl Term for Values {}
impl Term for Squares {}

impl Factors<1> for Values {
    #[inline(always)]
    fn factors<V: Copy>([x]: [V; 1]) -> (V, Option<V>) {
        (x, None)
    }
}

impl Factors<1> for Squares {
    #[inline(always)]
    fn factors<V: Copy>([x]: [V; 1]) -> (V, Option<V>) {
        (x, Some(x))
    }
}

impl Factors<2> for Products {
    #[inline(always)]
    fn factors<V: Copy>([a, b]: [V; 2]) -> (V, Option<V>) {
        (a, Some(b))
    }
}

pub(super) struct Wide<T> {
    term: PhantomData<T>,
    /// Widening competes with addition for the same ports, but not with multiply-add. This 1 is
    /// hidden from the compiler, which would turn a product with it back into an addition.
    one: f64,
}

impl<T> Wide<T> {
    pub(super) fn new() -> Self {
        Self { term: PhantomData, one: std::hint::black_box(1.0) }
    }
}

impl<T: Factors<N>, const N: usize> Reduction<N> for Wide<T> {
    type Output = f64;
    type State<S: Simd> = S::F64;

    #[inline(always)]
    fn start<S: Simd>(&self, s: S) -> S::F64 {
        s.splat_f64(0.0)
    }

    #[inline(always)]
    fn step<S: Simd>(&self, s: S, sum: S::F64, values: [S::F32; N]) -> S::F64 {
        match T::factors(values) {
            (a, Some(b)) => s.mul_add_f64(s.widen(a), s.widen(b), sum),
            (a, None) if S::HAS_FMA => s.mul_add_f64(s.widen(a), s.splat_f64(self.one), sum),
            (a, None) => s.add_f64(s.widen(a), sum),
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, sums: &[S::F64]) -> f64 {
        let mut total = s.splat_f64(0.0);
        for &sum in sums {
            total = s.add_f64(total, sum);
        }
        s.sum_f64(total)
    }
}

pub(super) struct Narrow<T>(pub(super) T);

impl<T: Factors<N>, const N: usize> Reduction<N> for Narrow<T> {
    type Output = f64;
    type State<S: Simd> = S::F32;

    #[inline(always)]
    fn start<S: Simd>(&self, s: S) -> S::F32 {
        s.splat(0.0)
    }

    #[inline(always)]
    fn step<S: Simd>(&self, s: S, sum: S::F32, values: [S::F32; N]) -> S::F32 {
        match T::factors(values) {
            (a, Some(b)) => s.mul_add(a, b, sum),
            (a, None) => s.add(a, sum),
        }
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, sums: &[S::F32]) -> f64 {
        let mut total = s.splat(0.0);
        for &sum in sums {
            total = s.add(total, sum);
        }
        s.sum(total).into()
    }
}

/// The rounded sum, and exactly what the rounding lost.
#[inline(always)]
fn two_sum<S: Simd>(s: S, a: S::F32, b: S::F32) -> (S::F32, S::F32) {
    let sum = s.add(a, b);
    let b_part = s.sub(sum, a);
    (sum, s.add(s.sub(a, s.sub(sum, b_part)), s.sub(b, b_part)))
}

/// The rounded product, and exactly what the rounding lost.
#[inline(always)]
fn two_product<S: Simd>(s: S, a: S::F32, b: S::F32) -> (S::F32, S::F32) {
    let product = s.mul(a, b);
    let negated = s.sub(s.splat(0.0), product);
    if S::HAS_FMA {
        return (product, s.mul_add(a, b, negated));
    }
    // Halves of 12 bits multiply exactly.
    let upper = s.splat_u32(0xFFFF_F000);
    let a_high = s.as_f32(s.and(s.as_int(a), upper));
    let b_high = s.as_f32(s.and(s.as_int(b), upper));
    let a_low = s.sub(a, a_high);
    let b_low = s.sub(b, b_high);
    let error =
        s.mul_add(a_low, b_high, s.mul_add(a_high, b_low, s.mul_add(a_high, b_high, negated)));
    (product, s.mul_add(a_low, b_low, error))
}

pub(super) struct Compensated<T>(pub(super) T);

impl<T: Factors<N>, const N: usize> Reduction<N> for Compensated<T> {
    type Output = f64;
    /// The sum, the sum of its errors, and the sum of that one's errors.
    type State<S: Simd> = [S::F32; 3];

    #[inline(always)]
    fn start<S: Simd>(&self, s: S) -> [S::F32; 3] {
        [s.splat(0.0); 3]
    }

    #[inline(always)]
    fn step<S: Simd>(
        &self,
        s: S,
        [sum, mut errors, mut rest]: [S::F32; 3],
        values: [S::F32; N],
    ) -> [S::F32; 3] {
        let (mut term, factor) = T::factors(values);
        if let Some(factor) = factor {
            let (error, lost);
            (term, error) = two_product(s, term, factor);
            (errors, lost) = two_sum(s, errors, error);
            rest = s.add(rest, lost);
        }
        let (sum, error) = two_sum(s, sum, term);
        let (errors, lost) = two_sum(s, errors, error);
        [sum, errors, s.add(rest, lost)]
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, states: &[[S::F32; 3]]) -> f64 {
        let mut levels = [0.0; 3];
        for state in states {
            for level in 0..3 {
                let mut lanes = [0.0; MAX_LANES];
                s.store(state[level], &mut lanes);
                levels[level] += lanes.map(f64::from).iter().sum::<f64>();
            }
        }
        // The error of an infinite sum is NaN.
        if levels[0].is_finite() { levels[0] + levels[1] + levels[2] } else { levels[0] }
    }
}
