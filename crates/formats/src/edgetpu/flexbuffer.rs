//! As much of FlexBuffers as an operator's options need. Offsets point backwards.

use super::{damaged, number, part};
use crate::Error;

const STRING: u8 = 5;
const MAP: u8 = 9;
/// Real options have under ten.
const MAX_KEYS: usize = 256;

/// The string under a one-letter `key` of the map at the root.
pub(super) fn string_in_map(buffer: &[u8], key: u8) -> Result<Option<&[u8]>, Error> {
    let malformed = || damaged("an operator's options are not a map");
    let before = |at: usize, bytes: usize| at.checked_sub(bytes).ok_or_else(malformed);
    let unsigned = |at: usize, width: usize| -> Result<usize, Error> {
        let bytes = part(buffer, at, width)
            .ok()
            .filter(|_| width.is_power_of_two() && width <= 8)
            .ok_or_else(malformed)?;
        bytes
            .iter()
            .rev()
            .fold(0u64, |value, &byte| value << 8 | u64::from(byte))
            .try_into()
            .map_err(|_| malformed())
    };
    let follow = |at: usize, width: usize| before(at, unsigned(at, width)?);
    let unpack = |packed: u8| (packed >> 2, 1usize << (packed & 3));

    let trailer = before(buffer.len(), 2)?;
    let (kind, width) = unpack(buffer[trailer]);
    let root_width = usize::from(buffer[trailer + 1]);
    let map = follow(before(trailer, root_width)?, root_width)?;
    let count = unsigned(before(map, width)?, width)?;
    let key_width = unsigned(before(map, 2 * width)?, width)?;
    if kind != MAP || count > MAX_KEYS || key_width > 8 {
        return Err(malformed());
    }
    let keys = follow(before(map, 3 * width)?, width)?;
    for index in 0..count {
        let (kind, length_width) = unpack(number(buffer, map + count * width + index)?);
        if part(buffer, follow(keys + index * key_width, key_width)?, 2)? == [key, 0]
            && kind == STRING
        {
            let string = follow(map + index * width, width)?;
            return part(buffer, string, unsigned(before(string, length_width)?, length_width)?)
                .map(Some);
        }
    }
    Ok(None)
}
