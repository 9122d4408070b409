//! The table of ggml's block types. A new one is a row here.
//!
//! A row lists the fields of a block in order, each with its size in bytes and under ggml's name.
//!
//! | Field | It holds |
//! | --- | --- |
//! | `qs` | A number for each value, or only its low bits. It is `ql` in `q6_k`. |
//! | `qh`, `hmask` | The numbers' high bits |
//! | `signs` | A lattice's signs, unless they share `qs` |
//! | `d`, `e` | The scale, or its exponent |
//! | `m`, `dmin` | The offset, or the unit of the groups' offsets |
//! | `scales` | A small integer for each group, which multiplies `d`, and perhaps one for `dmin` |

use std::mem::offset_of;

use super::lattice::{Lattice, grids};
use super::layout::{
    BitList, BlockLayout, Field, Half, Levels, Multiples, Numbers, Offsets, Scales,
};
use crate::Error;

/// A block type as a type, so that code is compiled for its layout.
pub trait Type: Copy {
    /// The same as a value.
    const GGML: Ggml;
    /// Where it keeps its parts.
    const LAYOUT: BlockLayout;
}

/// Work that is compiled for each block type.
pub trait WithType {
    /// What the work returns.
    type Output;

    /// Does the work.
    fn call<T: Type>(self) -> Self::Output;
}

macro_rules! types {
    (
        of_levels {$(
            $(#[$doc:meta])+
            $variant:ident = $id:literal, $name:literal, $len:literal values in groups of $group:literal,
            { $($field:ident: $bytes:literal),+ }
            $numbers:expr, $levels:expr, $scales:expr, $offsets:expr;
        )+}
        others {$(
            $(#[$other_doc:meta])+
            $other:ident = $other_id:literal, $other_name:literal,
            $other_len:literal values in $other_bytes:literal bytes;
        )+}
    ) => {
        /// One of ggml's block types, in which GGUF files hold quantized weights. Each row of such
        /// a tensor is a whole number of blocks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(non_camel_case_types, reason = "everyone knows them by ggml's names")]
        pub enum Ggml {
            $($(#[$doc])+ $variant = $id,)+
            $($(#[$other_doc])+ $other = $other_id,)+
        }

        impl Ggml {
            /// Every block type.
            pub const ALL: &[Self] = &[$(Self::$variant,)+ $(Self::$other,)+];

            /// ggml's name, in lower case.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                    $(Self::$other => $other_name,)+
                }
            }

            /// The values in a block.
            pub const fn block_len(self) -> usize {
                match self {
                    $(Self::$variant => $len,)+
                    $(Self::$other => $other_len,)+
                }
            }

            /// The size of a block.
            pub fn block_bytes(self) -> usize {
                match self {
                    $(Self::$variant => $variant::LAYOUT.block_bytes,)+
                    $(Self::$other => $other_bytes,)+
                }
            }

            /// Calls `work` with this as a type. It fails for those that have no blocks of levels.
            #[inline(always)]
            #[doc(hidden)]
            pub fn with_type<W: WithType>(self, work: W) -> Result<W::Output, Error> {
                match self {
                    $(Self::$variant => Ok(work.call::<$variant>()),)+
                    $(Self::$other)|+ => Err(Error::Opaque(self)),
                }
            }
        }

        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            #[allow(non_camel_case_types, reason = "it is named after its variant")]
            struct $variant {
                $($field: [u8; $bytes],)+
            }

            impl Type for $variant {
                const GGML: Ggml = Ggml::$variant;
                #[allow(unused_variables, reason = "some kinds of scales and numbers have a fixed place")]
                const LAYOUT: BlockLayout = {
                    $(let $field = offset_of!(Self, $field);)+
                    BlockLayout {
                        block_len: $len,
                        block_bytes: size_of::<Self>(),
                        group_len: $group,
                        numbers: $numbers,
                        levels: $levels,
                        scales: $scales,
                        offsets: $offsets,
                    }
                };
            }
        )+
    };
}

/// Closer together near zero, where most weights are.
const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of a float with 2 bits of exponent and 1 of mantissa.
const FLOAT4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

types! {
    of_levels {
        /// 8.5 bits: a byte for each value, and a scale for each 32.
        Q8_0 = 8, "q8_0", 32 values in groups of 32,
            { d: 2, qs: 32 }
            Numbers::Whole(Field { start: qs, bits: 8, stripe: 32 }), Levels::Signed,
            Scales::Half(d), Offsets::None;
        /// 6.56 bits, in blocks of 256 with a scale for each 16.
        Q6_K = 14, "q6_k", 256 values in groups of 16,
            { ql: 128, qh: 64, scales: 16, d: 2 }
            Numbers::Split {
                low: Field { start: ql, bits: 4, stripe: 64 },
                high: Field { start: qh, bits: 2, stripe: 32 },
            },
            Levels::Above(32),
            Scales::Multiples { unit: Half::At(d), multiples: Multiples::Signed(scales) }, Offsets::None;
        /// 6 bits, with a scale and an offset for each 32.
        Q5_1 = 7, "q5_1", 32 values in groups of 32,
            { d: 2, m: 2, qh: 4, qs: 16 }
            Numbers::Split {
                low: Field { start: qs, bits: 4, stripe: 16 },
                high: Field { start: qh, bits: 1, stripe: 1 },
            },
            Levels::Above(0),
            Scales::Half(d), Offsets::Half(m);
        /// 5.5 bits, in blocks of 256 with a scale and an offset for each 32.
        Q5_K = 13, "q5_k", 256 values in groups of 32,
            { d: 2, dmin: 2, scales: 12, qh: 32, qs: 128 }
            Numbers::Split {
                low: Field { start: qs, bits: 4, stripe: 32 },
                high: Field { start: qh, bits: 1, stripe: 32 },
            },
            Levels::Above(0),
            Scales::Multiples { unit: Half::At(d), multiples: Multiples::Sixes }, Offsets::Multiples { unit: dmin };
        /// 5.5 bits, with a scale for each 32.
        Q5_0 = 6, "q5_0", 32 values in groups of 32,
            { d: 2, qh: 4, qs: 16 }
            Numbers::Split {
                low: Field { start: qs, bits: 4, stripe: 16 },
                high: Field { start: qh, bits: 1, stripe: 1 },
            },
            Levels::Above(16),
            Scales::Half(d), Offsets::None;
        /// 5 bits, with a scale and an offset for each 32.
        Q4_1 = 3, "q4_1", 32 values in groups of 32,
            { d: 2, m: 2, qs: 16 }
            Numbers::Whole(Field { start: qs, bits: 4, stripe: 16 }), Levels::Above(0),
            Scales::Half(d), Offsets::Half(m);
        /// 4.5 bits, in blocks of 256 with a scale and an offset for each 32.
        Q4_K = 12, "q4_k", 256 values in groups of 32,
            { d: 2, dmin: 2, scales: 12, qs: 128 }
            Numbers::Whole(Field { start: qs, bits: 4, stripe: 32 }), Levels::Above(0),
            Scales::Multiples { unit: Half::At(d), multiples: Multiples::Sixes }, Offsets::Multiples { unit: dmin };
        /// 4.5 bits, with a scale for each 32.
        Q4_0 = 2, "q4_0", 32 values in groups of 32,
            { d: 2, qs: 16 }
            Numbers::Whole(Field { start: qs, bits: 4, stripe: 16 }), Levels::Above(8),
            Scales::Half(d), Offsets::None;
        /// 4.5 bits, with levels that are closer together near zero and a scale for each 32.
        IQ4_NL = 20, "iq4_nl", 32 values in groups of 32,
            { d: 2, qs: 16 }
            Numbers::Whole(Field { start: qs, bits: 4, stripe: 16 }), Levels::Table(&NON_LINEAR),
            Scales::Half(d), Offsets::None;
        /// 4.5 bits: 4-bit floats, in blocks of 64 with an 8-bit float as the scale of each 16.
        NVFP4 = 40, "nvfp4", 64 values in groups of 16,
            { d: 4, qs: 32 }
            Numbers::Whole(Field { start: qs, bits: 4, stripe: 8 }), Levels::Table(&FLOAT4),
            Scales::SmallFloats, Offsets::None;
        /// 4.25 bits: the levels of `iq4_nl`, in blocks of 256 with a scale for each 32.
        IQ4_XS = 23, "iq4_xs", 256 values in groups of 32,
            { d: 2, scales_h: 2, scales_l: 4, qs: 128 }
            Numbers::Whole(Field { start: qs, bits: 4, stripe: 16 }), Levels::Table(&NON_LINEAR),
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Centred {
                    low: Field { start: scales_l, bits: 4, stripe: 1 },
                    high: Field { start: scales_h, bits: 2, stripe: 1 },
                },
            },
            Offsets::None;
        /// 4.25 bits: 4-bit floats, with a power of two as the scale of each 32.
        MXFP4 = 39, "mxfp4", 32 values in groups of 32,
            { e: 1, qs: 16 }
            Numbers::Whole(Field { start: qs, bits: 4, stripe: 16 }), Levels::Table(&FLOAT4),
            Scales::PowerOfTwo, Offsets::None;
        /// 3.44 bits, in blocks of 256 with a scale for each 16.
        Q3_K = 11, "q3_k", 256 values in groups of 16,
            { hmask: 32, qs: 64, scales_l: 8, scales_h: 4, d: 2 }
            Numbers::Split {
                low: Field { start: qs, bits: 2, stripe: 32 },
                high: Field { start: hmask, bits: 1, stripe: 32 },
            },
            Levels::Above(4),
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Centred {
                    low: Field { start: scales_l, bits: 4, stripe: 8 },
                    high: Field { start: scales_h, bits: 2, stripe: 4 },
                },
            },
            Offsets::None;
        /// 2.63 bits, in blocks of 256 with a scale and an offset for each 16.
        Q2_K = 10, "q2_k", 256 values in groups of 16,
            { scales: 16, qs: 64, d: 2, dmin: 2 }
            Numbers::Whole(Field { start: qs, bits: 2, stripe: 32 }), Levels::Above(0),
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Unsigned(Field { start: scales, bits: 4, stripe: 16 }),
            },
            Offsets::Multiples { unit: dmin };
        /// 2.25 bits, with a scale for each 64.
        Q2_0 = 42, "q2_0", 64 values in groups of 32,
            { d: 2, qs: 16 }
            Numbers::Whole(Field { start: qs, bits: 2, stripe: 1 }), Levels::Above(1),
            Scales::Half(d), Offsets::None;
        /// 2.06 bits for ternary weights, with a scale for each 256.
        TQ2_0 = 35, "tq2_0", 256 values in groups of 32,
            { qs: 64, d: 2 }
            Numbers::Whole(Field { start: qs, bits: 2, stripe: 32 }), Levels::Above(1),
            Scales::Half(d), Offsets::None;
        /// 1.69 bits for ternary weights, with a scale for each 256.
        TQ1_0 = 34, "tq1_0", 256 values in groups of 32,
            { qs: 48, qh: 4, d: 2 }
            Numbers::Ternary, Levels::Above(1),
            Scales::Half(d), Offsets::None;
        /// 1.13 bits: a sign for each value, and a scale for each 128.
        Q1_0 = 41, "q1_0", 128 values in groups of 32,
            { d: 2, qs: 16 }
            Numbers::Whole(Field { start: qs, bits: 1, stripe: 1 }), Levels::Signs,
            Scales::Half(d), Offsets::None;
        /// 3.44 bits: one of 512 lattice points for each 4 values, and a scale for each 32.
        IQ3_S = 21, "iq3_s", 256 values in groups of 32,
            { d: 2, qs: 64, qh: 8, signs: 32, scales: 4 }
            Numbers::Lattice(Lattice {
                grid: grids::IQ3_S,
                low: BitList::packed(qs, 8, 8),
                high: Some(BitList::packed(qh, 8, 1)),
                flags: BitList::packed(signs, 4, 8),
            }),
            Levels::OfEntry,
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Odd { list: BitList::packed(scales, 2, 4), divisor: 1 },
            },
            Offsets::None;
        /// 3.06 bits: one of 256 lattice points for each 4 values, and a scale for each 32.
        IQ3_XXS = 18, "iq3_xxs", 256 values in groups of 32,
            { d: 2, qs: 64, signs: 32 }
            Numbers::Lattice(Lattice {
                grid: grids::IQ3_XXS,
                low: BitList::packed(qs, 8, 8),
                high: None,
                flags: BitList::packed(signs, 4, 7),
            }),
            Levels::OfEntry,
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Odd { list: BitList::packed(signs, 1, 4).within(4, 28), divisor: 4 },
            },
            Offsets::None;
        /// 2.56 bits: one of 1,024 lattice points for each 8 values, and a scale for each 16.
        IQ2_S = 22, "iq2_s", 256 values in groups of 16,
            { d: 2, qs: 32, signs: 32, qh: 8, scales: 8 }
            Numbers::Lattice(Lattice {
                grid: grids::IQ2_S,
                low: BitList::packed(qs, 4, 8),
                high: Some(BitList::packed(qh, 4, 2)),
                flags: BitList::packed(signs, 4, 8),
            }),
            Levels::OfEntry,
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Odd { list: BitList::packed(scales, 2, 4), divisor: 8 },
            },
            Offsets::None;
        /// 2.31 bits: one of 512 lattice points for each 8 values, and a scale for each 16.
        IQ2_XS = 17, "iq2_xs", 256 values in groups of 16,
            { d: 2, qs: 64, scales: 8 }
            Numbers::Lattice(Lattice {
                grid: grids::IQ2_XS,
                low: BitList::packed(qs, 4, 8).within(8, 0).apart(16),
                high: Some(BitList::packed(qs, 4, 1).within(8, 8).apart(16)),
                flags: BitList::packed(qs, 4, 7).within(8, 9).apart(16),
            }),
            Levels::OfEntry,
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Odd { list: BitList::packed(scales, 2, 4), divisor: 8 },
            },
            Offsets::None;
        /// 2.06 bits: one of 256 lattice points for each 8 values, and a scale for each 32.
        IQ2_XXS = 16, "iq2_xxs", 256 values in groups of 32,
            { d: 2, qs: 64 }
            Numbers::Lattice(Lattice {
                grid: grids::IQ2_XXS,
                low: BitList::packed(qs, 4, 8).within(8, 0),
                high: None,
                flags: BitList::packed(qs, 4, 7).within(8, 32),
            }),
            Levels::OfEntry,
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Odd { list: BitList::packed(qs, 1, 4).within(8, 60), divisor: 8 },
            },
            Offsets::None;
        /// 1.75 bits: one of 2,048 lattice points for each 8 values, and a scale for each 16.
        IQ1_M = 29, "iq1_m", 256 values in groups of 16,
            { qs: 32, qh: 16, scales: 8 }
            Numbers::Lattice(Lattice {
                grid: grids::IQ1,
                low: BitList::packed(qs, 4, 8),
                high: Some(BitList::packed(qh, 4, 3).apart(4)),
                flags: BitList::packed(qh, 4, 1).within(2, 3).apart(4),
            }),
            Levels::OfEntry,
            Scales::Multiples {
                unit: Half::InNibbles(scales),
                multiples: Multiples::Odd { list: BitList::packed(scales, 4, 3), divisor: 8 },
            },
            Offsets::None;
        /// 1.56 bits: one of 2,048 lattice points for each 8 values, and a scale for each 32.
        IQ1_S = 19, "iq1_s", 256 values in groups of 32,
            { d: 2, qs: 32, qh: 16 }
            Numbers::Lattice(Lattice {
                grid: grids::IQ1,
                low: BitList::packed(qs, 4, 8),
                high: Some(BitList::packed(qh, 4, 3)),
                flags: BitList::packed(qh, 4, 1).within(2, 15).apart(0),
            }),
            Levels::OfEntry,
            Scales::Multiples {
                unit: Half::At(d),
                multiples: Multiples::Odd { list: BitList::packed(qh, 1, 3).within(2, 12), divisor: 8 },
            },
            Offsets::None;
    }
    others {
        /// 8 bits: a float with 4 bits of exponent and 3 of mantissa, and no scale.
        F8_E4M3 = 43, "f8_e4m3", 1 values in 1 bytes;
        /// One of ggml's types for activations. It is listed and copied, but its values cannot be read.
        Q8_1 = 9, "q8_1", 32 values in 36 bytes;
        /// One of ggml's types for activations. It is listed and copied, but its values cannot be read.
        Q8_K = 15, "q8_k", 256 values in 292 bytes;
    }
}
