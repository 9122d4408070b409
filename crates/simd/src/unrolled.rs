//! Loops over arrays that must stay in registers.

/// `unroll!(for index in 0..N { … })` is that loop, certain to be unrolled, for a constant `N` up to 16.
///
/// The compiler leaves a loop with a long body as it is, and then the sums that it indexes go through
/// memory. The body becomes a closure, so it cannot `break` or `continue`.
#[doc(hidden)]
#[macro_export]
macro_rules! unroll {
    (for $index:ident in 0..$count:tt $body:block) => {
        $crate::unrolled::<$count>(
            #[inline(always)]
            |$index| $body,
        )
    };
}

/// What [`unroll`] calls.
#[cfg(not(unoptimised))]
#[inline(always)]
pub fn unrolled<const N: usize>(mut f: impl FnMut(usize)) {
    macro_rules! calls {
        ($($index:literal)+) => {$(if const { $index < N } { f($index) })+};
    }
    const { assert!(N <= 16) };
    calls!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
}

/// Without optimisation it is a plain loop. Each copy of its body would have variables of its own,
/// and nested copies would overflow a thread's stack.
#[cfg(unoptimised)]
#[inline(always)]
pub fn unrolled<const N: usize>(mut f: impl FnMut(usize)) {
    for index in 0..N {
        f(index);
    }
}
