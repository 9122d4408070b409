//! Functions of one value at a time.

use packmat_simd::{Extras, Kernel, Simd, Target};

use super::vector::{exp_of, gated, gelu_by_erf, gelu_by_tanh, tanh_of};
use crate::Error;
use crate::slices::{map, map_several};

macro_rules! elementwise {
    ($($(#[$doc:meta])+ $name:ident: |$s:ident, $x:ident| $body:expr;)+) => {$(
        $(#[$doc])+
        pub fn $name(target: Target, values: &mut [f32]) {
            struct Map<'a>(&'a mut [f32]);
            impl Kernel for Map<'_> {
                type Output = ();
                const EXTRAS: Extras = Extras::NOTHING;
                #[inline(always)]
                fn run<S: Simd>(self, $s: S) {
                    map($s, self.0, #[inline(always)] |$x| $body);
                }
            }
            target.run(Map(values));
        }
    )+};
}

elementwise! {
    /// e^x. The relative error is below 4e-7 wherever the result is a normal number.
    exp: |s, x| exp_of(s, x);
    /// The hyperbolic tangent. The absolute error is below 3e-7.
    tanh: |s, x| tanh_of(s, x);
    /// `1 / (1 + e^-x)`. The absolute error is below 2e-7.
    sigmoid: |s, x| gated(s, s.splat(1.0), x);
    /// `x * sigmoid(x)`. The error is below `3e-7 * max(1, |x|)`.
    silu: |s, x| gated(s, x, x);
    /// GELU in its tanh form, as Gemma and GPT-2 use it. It differs from [`gelu_erf`] by up to
    /// 0.0005. The error is below `3e-7 * max(1, |x|)`.
    gelu: |s, x| gelu_by_tanh(s, x);
}

/// GELU as it is defined, `x * (1 + erf(x / √2)) / 2`. BERT and Whisper use it, and it is what
/// `"gelu"` means in a `config.json`. The error is below `3e-7 * max(1, |x|)`.
pub fn gelu_erf(target: Target, values: &mut [f32]) {
    struct Map<'a>(&'a mut [f32]);
    impl Kernel for Map<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::NOTHING;
        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            let rest = map_several::<S, 4>(
                s,
                self.0,
                #[inline(always)]
                |x| gelu_by_erf(s, x),
            );
            map(
                s,
                rest,
                #[inline(always)]
                |x| gelu_by_erf(s, [x])[0],
            );
        }
    }
    target.run(Map(values));
}

/// The function that a layer applies to each of its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// Negative values become 0.
    Relu,
    /// [`gelu`], the tanh form.
    GeluTanh,
    /// [`gelu_erf`].
    GeluErf,
    /// [`silu`].
    Silu,
    /// [`sigmoid`].
    Sigmoid,
    /// [`tanh`].
    Tanh,
}

impl Activation {
    /// Replaces each value by the function of it.
    pub fn apply(self, target: Target, values: &mut [f32]) {
        match self {
            Self::Relu => relu(values),
            Self::GeluTanh => gelu(target, values),
            Self::GeluErf => gelu_erf(target, values),
            Self::Silu => silu(target, values),
            Self::Sigmoid => sigmoid(target, values),
            Self::Tanh => tanh(target, values),
        }
    }

    /// The gated form, `gates = f(gates) * values`. That is SwiGLU for [`Silu`](Self::Silu), and
    /// GeGLU for either GELU. It adds one rounding to the function's error.
    ///
    /// # Errors
    ///
    /// It fails if the lengths differ.
    pub fn gate(self, target: Target, gates: &mut [f32], values: &[f32]) -> Result<(), Error> {
        /// So many values stay in the first-level cache between the two steps.
        const PIECE: usize = 2048;
        Error::check_length("what is gated", gates.len(), values.len())?;
        for (gates, values) in gates.chunks_mut(PIECE).zip(values.chunks(PIECE)) {
            self.apply(target, gates);
            target.run(Times { products: gates, factors: values });
        }
        Ok(())
    }
}

fn relu(values: &mut [f32]) {
    for value in values {
        *value = if *value < 0.0 { 0.0 } else { *value };
    }
}

struct Times<'a> {
    products: &'a mut [f32],
    factors: &'a [f32],
}

impl Kernel for Times<'_> {
    type Output = ();
    const EXTRAS: Extras = Extras::NOTHING;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for (product, factor) in self.products.iter_mut().zip(self.factors) {
            *product *= factor;
        }
    }
}

/// `values += factor * addends`, with the product and the sum each rounded once.
///
/// # Errors
///
/// It fails if the lengths differ.
pub fn scaled_add(
    target: Target,
    values: &mut [f32],
    factor: f32,
    addends: &[f32],
) -> Result<(), Error> {
    struct ScaledAdd<'a>(&'a mut [f32], f32, &'a [f32]);
    impl Kernel for ScaledAdd<'_> {
        type Output = ();
        const EXTRAS: Extras = Extras::NOTHING;
        #[inline(always)]
        fn run<S: Simd>(self, _: S) {
            for (value, addend) in self.0.iter_mut().zip(self.2) {
                *value += self.1 * addend;
            }
        }
    }
    Error::check_length("the addends", values.len(), addends.len())?;
    target.run(ScaledAdd(values, factor, addends));
    Ok(())
}
