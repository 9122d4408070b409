//! The table of codecs. A new codec is one row here, and the module that the row names.

/// Calls the macro `$then` with the table in brackets, followed by any further tokens.
///
/// A row has the variant of `Codec` and of the tensor crate's `DType`, the name, the number that
/// stands for the codec in a file, and its module. There, a type of the variant's name is the
/// codec's `StreamFormat`, and its `DEFINITION` has the rest. File numbers up to 8 are gemma.cpp's, and
/// no number ever changes.
#[macro_export]
#[doc(hidden)]
macro_rules! with_codec_table {
    ($then:ident $($more:tt)*) => {
        $then! {
            [
                /// IEEE single precision.
                F32 = "f32", 1, floats;
                /// IEEE half precision.
                F16 = "f16", 32, floats;
                /// The upper half of an f32.
                Bf16 = "bf16", 2, floats;
                /// 8.25 bits: a byte per value, with a step and a zero point for each 128.
                I8 = "i8", 8, int8;
                /// 8 bits: a small float, more precise for large magnitudes than for small ones.
                Sfp = "sfp", 3, sfp;
                /// 4.5 bits: an index per value, into a table of 16 for each 256.
                Nuq = "nuq", 4, nuq;
            ]
            $($more)*
        }
    };
}
