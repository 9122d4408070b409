//! Reading as many neighbouring spans of one row as a vector has lanes, which is a *run*.
//!
//! Nothing is transposed. Each *segment* of a vector, which is 16 bytes, serves four spans: a *quad*. Eight
//! vectors hold the levels of each quad in order, and the scales have a lane for each span:
//!
//! ```text
//!              segment 0                segment 1
//! levels 0     values 0 to 15           values 128 to 143
//! levels 1     values 16 to 31          values 144 to 159
//! levels 2     values 32 to 47          values 160 to 175
//! …
//! scales       spans 0, 1, 2, 3         spans 4, 5, 6, 7
//! ```
//!
//! Every type repeats itself after two quads. So where each byte of those vectors comes from is worked out
//! for two quads at compile time, and a few loads and shuffles remain.

mod gather;
mod lattice;
mod numbers;
mod scales;

use std::marker::PhantomData;

use gather::{QUAD, Quads, SEGMENT};
use packmat_simd::{Simd, unroll};

use super::conversions::biased_levels;
use super::lattice::in_registers;
use super::{BlockLayout, Codes, SPAN, SPAN_WORDS, Type, has_codes};

/// The values of a *record* on a target with so many lanes: the fewest whole runs that are whole blocks of
/// every type.
pub const fn record_len(lanes: usize) -> usize {
    if lanes * SPAN > 2 * QUAD { lanes * SPAN } else { 2 * QUAD }
}

/// Where a [`Run`] has the level of one of its values: in which vector, and in which byte of a segment.
pub const fn place_in_run(layout: &BlockLayout, value: usize) -> (usize, usize) {
    let (span, half, in_half) = (value % QUAD / SPAN, value % SPAN / SEGMENT, value % SEGMENT);
    if layout.is_lattice() {
        (in_half / 4 * 2 + half, 4 * span + in_half % 4)
    } else {
        (2 * span + half, in_half)
    }
}

/// A run of one row, unpacked. It needs a target with four lanes or more.
pub struct Run<S: Simd> {
    /// With the layout's [`bias`](super::BlockLayout::bias) added. Those of a lattice type come transposed:
    /// vector `2 * word + half` has that word of that half of each lane's span.
    pub levels: [S::Int; SPAN_WORDS],
    /// Those of each span's first group and of its second, times [`gain`](Self::gain).
    pub scales: [S::F32; 2],
    /// The same, for a type that has offsets.
    pub offsets: [S::F32; 2],
}

/// A row of at least one record. If it is not whole records, the last one ends with the row, and overlaps
/// the one before.
pub struct Row<'a, S, T> {
    s: S,
    bytes: &'a [u8],
    last_record: &'a [u8],
    layout: PhantomData<T>,
}

impl<'a, S: Simd, T: Type> Row<'a, S, T> {
    const RECORD_BYTES: usize = record_len(S::LANES) / T::LAYOUT.block_len * T::LAYOUT.block_bytes;
    const RUNS_PER_RECORD: usize = record_len(S::LANES) / (S::LANES * SPAN);
    /// The mean size of a run.
    pub const RUN_BYTES: usize = Self::RECORD_BYTES / Self::RUNS_PER_RECORD;

    /// It panics if the row is too short.
    #[inline(always)]
    pub fn new(s: S, bytes: &'a [u8]) -> Self {
        Self {
            s,
            bytes,
            last_record: &bytes[bytes.len() - Self::RECORD_BYTES..],
            layout: PhantomData,
        }
    }

    /// What a type that [`has_codes`] needs for a run. It is best read well before that.
    #[inline(always)]
    pub fn codes(&self, index: usize) -> Codes<S, T> {
        if const { !has_codes::<S, T>() } {
            return Codes::zeros(self.s);
        }
        self.with_quads(
            index,
            #[inline(always)]
            |quads| Codes::read(self.s, lattice::words(quads)),
        )
    }

    /// One of the runs of its records.
    #[inline(always)]
    pub fn run(&self, index: usize, codes: &Codes<S, T>) -> Run<S> {
        self.with_quads(
            index,
            #[inline(always)]
            |quads| Run::read(quads, codes),
        )
    }

    /// `work` is compiled for each place that a run can have in a record.
    #[inline(always)]
    fn with_quads<R>(&self, index: usize, work: impl Fn(Quads<'_, S, T>) -> R) -> R {
        let start = index / Self::RUNS_PER_RECORD * Self::RECORD_BYTES;
        let record = self.bytes.get(start..start + Self::RECORD_BYTES).unwrap_or(self.last_record);
        let record = &record[..Self::RECORD_BYTES];
        if const { Self::RUNS_PER_RECORD == 2 } && index % 2 == 1 {
            work(Quads::new(self.s, record, 1))
        } else {
            work(Quads::new(self.s, record, 0))
        }
    }
}

impl<S: Simd> Run<S> {
    #[inline(always)]
    fn read<T: Type>(quads: Quads<'_, S, T>, codes: &Codes<S, T>) -> Self {
        let s = quads.s;
        let mut levels = [s.splat_u32(0); SPAN_WORDS];
        if const { T::LAYOUT.is_lattice() } {
            let [a, b, c, d, e, f, g, h] = if const { has_codes::<S, T>() } {
                codes.levels(s)
            } else {
                in_registers::levels::<S, T>(s, lattice::words(quads))
            };
            levels = [a, e, b, f, c, g, d, h];
        } else {
            unroll!(for vector in 0..SPAN_WORDS {
                levels[vector] = biased_levels::<S, T>(s, numbers::read(quads, vector));
            });
        }
        let mut run = Self {
            levels,
            scales: [scales::scales(quads, 0); 2],
            offsets: [scales::offsets(quads, 0); 2],
        };
        if const { T::LAYOUT.group_len < SPAN } {
            run.scales[1] = scales::scales(quads, 1);
            run.offsets[1] = scales::offsets(quads, 1);
        }
        run
    }

    /// A power of two that the scales and offsets are too large by. Dividing a row's sum by it is cheaper.
    pub const fn gain<T: Type>() -> f32 {
        scales::gain(&T::LAYOUT)
    }
}
