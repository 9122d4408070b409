//! Byte shuffles within one segment, which several instruction sets build their primitives from.

/// What [`deal_u8`](crate::Simd::deal_u8) ends with.
pub(crate) const DEAL: [u8; 16] = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15];

/// What [`drop_high_u8`](crate::Simd::drop_high_u8) starts with.
pub(crate) const DROP_HIGH: [u8; 16] = [0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0];

/// What [`repeat_byte`](crate::Simd::repeat_byte) is, for each byte.
pub(crate) const REPEAT: [[u8; 16]; 4] = [
    [0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12],
    [1, 1, 1, 1, 5, 5, 5, 5, 9, 9, 9, 9, 13, 13, 13, 13],
    [2, 2, 2, 2, 6, 6, 6, 6, 10, 10, 10, 10, 14, 14, 14, 14],
    [3, 3, 3, 3, 7, 7, 7, 7, 11, 11, 11, 11, 15, 15, 15, 15],
];
