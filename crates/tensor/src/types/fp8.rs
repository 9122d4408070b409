//! The values of the 8-bit floats.

use crate::DType;

/// Which bytes are not numbers.
#[derive(Clone, Copy)]
enum Specials {
    /// The highest exponent, as in IEEE's floats.
    Ieee,
    /// Only the highest magnitude, which is NaN.
    NanOnTop,
    /// Only what would be the negative zero, which is NaN. The exponent's bias is greater by one.
    NanForNegativeZero,
}

const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

const fn signed_value(byte: u8, mantissa_bits: i32, specials: Specials) -> f32 {
    let magnitude = (byte & 0x7F) as i32;
    let exponent = magnitude >> mantissa_bits;
    let mantissa = magnitude - (exponent << mantissa_bits);
    let highest = 0x7F >> mantissa_bits;
    let bias = highest / 2 + matches!(specials, Specials::NanForNegativeZero) as i32;
    let value = match specials {
        Specials::Ieee if exponent == highest && mantissa == 0 => f64::INFINITY,
        Specials::Ieee if exponent == highest => f64::NAN,
        Specials::NanOnTop if magnitude == 0x7F => f64::NAN,
        Specials::NanForNegativeZero if byte == 0x80 => f64::NAN,
        _ if exponent == 0 => mantissa as f64 * power_of_two(1 - bias - mantissa_bits),
        _ => {
            ((1 << mantissa_bits) + mantissa) as f64 * power_of_two(exponent - bias - mantissa_bits)
        }
    };
    (if byte < 0x80 { value } else { -value }) as f32
}

macro_rules! table {
    (|$byte:ident| $value:expr) => {
        &const {
            let mut values = [0.0; 256];
            let mut index = 0;
            while index < 256 {
                let $byte = index as u8;
                values[index] = $value;
                index += 1;
            }
            values
        }
    };
}

/// What each byte stands for, if `dtype` is an 8-bit float.
pub(crate) fn values(dtype: DType) -> Option<&'static [f32; 256]> {
    Some(match dtype {
        DType::F8E4M3 => table!(|byte| signed_value(byte, 3, Specials::NanOnTop)),
        DType::F8E5M2 => table!(|byte| signed_value(byte, 2, Specials::Ieee)),
        DType::F8E4M3Fnuz => table!(|byte| signed_value(byte, 3, Specials::NanForNegativeZero)),
        DType::F8E5M2Fnuz => table!(|byte| signed_value(byte, 2, Specials::NanForNegativeZero)),
        DType::F8E8M0 => table!(|byte| match byte {
            0xFF => f32::NAN,
            _ => power_of_two(byte as i32 - 127) as f32,
        }),
        _ => return None,
    })
}
