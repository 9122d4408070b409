//! The patterns that the instruction sets repeat.

/// Gives a token its `detect` and `run`. One feature list drives both detection and code
/// generation, so the two cannot disagree.
///
/// A token that `adds` some [`Extras`](crate::Extras) `to` another hands that one the kernels that
/// have no use for them.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! token {
    ($token:ty $(, adds $extras:ident to $plain:expr)?; $($feature:tt),+) => {
        impl $token {
            pub(crate) fn detect() -> Option<Self> {
                cpufeatures::new!(cpu, $($feature),+);
                cpu::get().then_some(Self(()))
            }

            #[inline]
            pub(crate) fn run<K: crate::Kernel>(self, kernel: K) -> K::Output {
                $(#[target_feature(enable = $feature)])+
                #[inline(never)]
                fn entry<K: crate::Kernel>(token: $token, kernel: K) -> K::Output {
                    // Only in a frame that is aligned for some other reason does the compiler
                    // align the vectors that it spills. Otherwise each crosses a cache line.
                    #[repr(align(64))]
                    struct Aligned;
                    let anchor = std::mem::MaybeUninit::<(u8, Aligned)>::uninit();
                    std::hint::black_box(&anchor);
                    kernel.run(token)
                }
                $(if const { !K::EXTRAS.include(crate::Extras::$extras) } {
                    return $plain.run(kernel);
                })?
                // SAFETY: a token exists only if `detect` saw these features, alone or among more.
                unsafe { entry(self, kernel) }
            }
        }
    };
}

/// Defines methods of a token whose bodies are intrinsics on values. None may dereference a
/// pointer: memory is reached through [`read`](crate::primitives::read), which checks bounds.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($name:ident($($arg:ident: $type:ty),*) -> $output:ty = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $output {
            // SAFETY: the intrinsics ask only for CPU features, and `self` proves those.
            unsafe { $body }
        }
    )+};
}

/// The same for bodies that need no `unsafe`.
macro_rules! plain {
    ($($name:ident($($arg:ident: $type:ty),*) -> $output:ty = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $output {
            $body
        }
    )+};
}
