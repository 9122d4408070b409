//! Kernels that are also compiled for types that are no part of their data.

use std::marker::PhantomData;

use crate::{Extras, Kernel, Simd, Target};

/// A [`Kernel`] that is compiled once for each `T`, such as a codec's format. Several types make a
/// tuple. [`Target::run_for`] runs it.
pub trait KernelFor<T> {
    /// What the work returns.
    type Output;

    /// The optional instructions that the work gains from.
    const EXTRAS: Extras;

    /// Does the work. Mark this `#[inline(always)]`, or it loses the target's features.
    fn run_for<S: Simd>(self, s: S) -> Self::Output;
}

/// A constant, for the `T` of a [`KernelFor`].
pub struct Count<const N: usize>;

impl Target {
    /// Runs `kernel`, compiled for this target and for `T`.
    #[doc(hidden)]
    #[inline]
    pub fn run_for<T, K: KernelFor<T>>(self, kernel: K) -> K::Output {
        self.run(Chosen(kernel, PhantomData))
    }
}

struct Chosen<K, T>(K, PhantomData<T>);

impl<T, K: KernelFor<T>> Kernel for Chosen<K, T> {
    type Output = K::Output;
    const EXTRAS: Extras = K::EXTRAS;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> K::Output {
        self.0.run_for(s)
    }
}
