//! Rows of numbers whose type is known only at run time.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use packmat_simd::{KernelFor, MAX_LANES, Simd, Target};

use crate::float::FloatType;
use crate::small_product::{COLUMN_MULTIPLE, Grid, Number};

/// So many numbers are a block of `q8_0`, and whole pairs of vectors.
pub(super) const CHUNK_LEN: usize = COLUMN_MULTIPLE;

/// A way to store [`CHUNK_LEN`] numbers.
pub(super) trait Chunk: Copy {
    type Bytes: Pod;

    /// One vector from `column` on.
    fn load_at<S: Simd>(s: S, chunk: &Self::Bytes, column: usize) -> S::F32;
}

impl<E: Number> Chunk for E {
    type Bytes = [E::Bytes; CHUNK_LEN];

    #[inline(always)]
    fn load_at<S: Simd>(s: S, chunk: &Self::Bytes, column: usize) -> S::F32 {
        E::load(s, cast_slice(&chunk[column..]))
    }
}

/// A scale in f16, and then signed bytes.
#[derive(Clone, Copy)]
pub(super) struct Q8_0;

impl Chunk for Q8_0 {
    type Bytes = [u8; size_of::<f16>() + CHUNK_LEN];

    #[inline(always)]
    fn load_at<S: Simd>(s: S, chunk: &Self::Bytes, column: usize) -> S::F32 {
        // The other lanes get quants, which mean nothing as f16.
        let scale: f32 = cast_slice(&[s.load_f16(chunk)])[0];
        s.mul(i8::load(s, &chunk[size_of::<f16>() + column..]), s.splat(scale))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NumberType {
    F32,
    F16,
    Bf16,
    I8,
    Q8_0,
}

impl From<FloatType> for NumberType {
    fn from(float: FloatType) -> Self {
        match float {
            FloatType::F32 => Self::F32,
            FloatType::F16 => Self::F16,
            FloatType::Bf16 => Self::Bf16,
        }
    }
}

impl NumberType {
    /// How many numbers share a scale that is stored among them.
    pub(super) fn block_len(self) -> usize {
        if self == Self::Q8_0 { CHUNK_LEN } else { 1 }
    }

    /// The bytes of `len` numbers, which are whole blocks.
    #[inline(always)]
    pub(super) fn size_of(self, len: usize) -> usize {
        match self {
            Self::F32 => len * size_of::<f32>(),
            Self::F16 | Self::Bf16 => len * size_of::<f16>(),
            Self::I8 => len,
            Self::Q8_0 => len / CHUNK_LEN * size_of::<<Q8_0 as Chunk>::Bytes>(),
        }
    }

    /// Runs `kernel`, compiled for this type, which is one that a cache holds.
    #[inline(always)]
    pub(super) fn run<K>(self, target: Target, kernel: K)
    where
        K: KernelFor<f32, Output = ()> + KernelFor<f16, Output = ()> + KernelFor<i8, Output = ()>,
    {
        match self {
            Self::F32 => target.run_for::<f32, _>(kernel),
            Self::F16 => target.run_for::<f16, _>(kernel),
            Self::I8 => target.run_for::<i8, _>(kernel),
            Self::Bf16 | Self::Q8_0 => unreachable!("the caller's numbers are widened first"),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Lines<'a> {
    pub(super) number: NumberType,
    pub(super) bytes: Grid<&'a [u8]>,
}

impl<'a> Lines<'a> {
    pub(super) fn of_f32(values: &'a [f32], stride: usize) -> Self {
        Self { number: NumberType::F32, bytes: Grid { values, stride }.in_bytes() }
    }

    /// Those from `line` on.
    #[inline(always)]
    pub(super) fn from(self, line: usize) -> Self {
        let values = &self.bytes.values[line * self.bytes.stride..];
        Self { bytes: Grid { values, ..self.bytes }, ..self }
    }

    /// The numbers from `column` on.
    #[inline(always)]
    pub(super) fn past(self, column: usize) -> Self {
        let values = &self.bytes.values[self.number.size_of(column)..];
        Self { bytes: Grid { values, ..self.bytes }, ..self }
    }

    /// Fills `out` with the first numbers of one line, times `factor`.
    #[inline(always)]
    pub(super) fn widen<S: Simd>(self, s: S, line: usize, factor: f32, out: &mut [f32]) {
        let bytes = self.from(line).bytes.values;
        match self.number {
            NumberType::F32 => widen::<S, f32>(s, bytes, factor, out),
            NumberType::F16 => widen::<S, f16>(s, bytes, factor, out),
            NumberType::Bf16 => widen::<S, bf16>(s, bytes, factor, out),
            NumberType::I8 => widen::<S, i8>(s, bytes, factor, out),
            NumberType::Q8_0 => {
                let chunks = bytes.as_chunks().0.iter();
                for (chunk, out) in chunks.zip(out.as_chunks_mut::<CHUNK_LEN>().0) {
                    for column in (0..CHUNK_LEN).step_by(S::LANES) {
                        let numbers = Q8_0::load_at(s, chunk, column);
                        s.store(s.mul(numbers, s.splat(factor)), &mut out[column..]);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd, E: Number>(s: S, bytes: &[u8], factor: f32, out: &mut [f32]) {
    let mut inputs = bytes[..out.len() * size_of::<E>()].chunks_exact(S::LANES * size_of::<E>());
    let mut outputs = out.chunks_exact_mut(S::LANES);
    for (bytes, out) in (&mut inputs).zip(&mut outputs) {
        s.store(s.mul(E::load(s, bytes), s.splat(factor)), out);
    }
    let rest = inputs.remainder();
    if !rest.is_empty() {
        let mut padded = [0; MAX_LANES * size_of::<f32>()];
        padded[..rest.len()].copy_from_slice(rest);
        s.store_partial(s.mul(E::load(s, &padded), s.splat(factor)), outputs.into_remainder());
    }
}
