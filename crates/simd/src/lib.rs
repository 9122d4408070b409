#![doc = include_str!("../README.md")]
#![allow(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("packmat computes on little-endian bytes in place, so it needs a little-endian CPU");

#[macro_use]
mod macros;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod columns;
mod cpu;
mod indices;
mod kernel_for;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod primitives;
mod row_order;
mod scalar;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_feature = "simd128"))]
mod shuffles;
#[cfg(target_arch = "x86_64")]
mod sse4;
mod strided;
mod target;
mod unrolled;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod wasm128;

#[doc(hidden)]
pub use columns::Columns;
#[doc(hidden)]
pub use cpu::Core;
#[doc(hidden)]
pub use indices::{Indices, TableLen};
#[doc(hidden)]
pub use kernel_for::{Count, KernelFor};
#[doc(hidden)]
pub use primitives::ROUNDER;
pub use primitives::{MAX_LANES, Simd};
#[doc(hidden)]
pub use row_order::RowOrder;
#[doc(hidden)]
pub use strided::Strided;
#[doc(hidden)]
pub use target::Extras;
pub use target::{Kernel, Target, TargetError};
#[doc(hidden)]
pub use unrolled::unrolled;
