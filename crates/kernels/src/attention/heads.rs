//! Queries, keys and values in the caller's memory.

use std::fmt;

use packmat_tensor::{DType, Ggml};

use super::lines::{Lines, NumberType};
use super::{MOST_HEAD_LEN, MOST_HEADS};
use crate::small_product::Grid;
use crate::{Error, Float, Rows};

/// The queries, the keys or the values of some tokens, in a borrowed buffer.
///
/// ```
/// use packmat_kernels::Rows;
/// use packmat_kernels::attention::Heads;
/// use packmat_kernels::tensor::DType;
///
/// // Five tokens with two heads of 8: first token by token, and then head by head.
/// let keys = [0.0f32; 5 * 2 * 8];
/// let by_token = Heads::side_by_side(Rows::new(&keys, 16)?, 8)?;
/// let by_head = Heads::strided(DType::F32, bytemuck::cast_slice(&keys), [5, 2, 8], [32, 160])?;
/// assert_eq!(by_token.shape(), by_head.shape());
/// # Ok::<(), packmat_kernels::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    number: NumberType,
    bytes: &'a [u8],
    shape: [usize; 3],
    token_stride: usize,
    head_stride: usize,
}

impl<'a> Heads<'a> {
    /// Each row is a token, in which heads of `head_len` numbers stand side by side.
    ///
    /// # Errors
    ///
    /// It fails unless a row is 1 to 65,536 whole heads of 1 to 1,024 numbers.
    pub fn side_by_side<T: Float>(rows: Rows<'a, T>, head_len: usize) -> Result<Self, Error> {
        let [tokens, width] = rows.shape();
        let heads = whole_heads(width, head_len)?;
        let bytes = rows.of_any_type().bytes;
        let strides = [bytes.stride(), head_len * size_of::<T>()];
        Self::new(T::TYPE.into(), bytes.values(), [tokens, heads, head_len], strides)
    }

    /// `[tokens, heads, head_len]` numbers of f32, f16, bf16 or `q8_0`, at any alignment. The strides are the
    /// bytes from one token to the next, and from one head to the next.
    ///
    /// # Errors
    ///
    /// It fails for another type, unless there are 1 to 65,536 heads of 1 to 1,024 numbers, if a head of `q8_0`
    /// is not whole blocks of 32, if several tokens have a stride of 0, or if `bytes` ends before the last head does.
    pub fn strided(
        dtype: DType,
        bytes: &'a [u8],
        shape: [usize; 3],
        strides: [usize; 2],
    ) -> Result<Self, Error> {
        let number = match dtype {
            DType::F32 => NumberType::F32,
            DType::F16 => NumberType::F16,
            DType::Bf16 => NumberType::Bf16,
            DType::Ggml(Ggml::Q8_0) => NumberType::Q8_0,
            _ => {
                return Err(Error::Invalid(format!(
                    "attention takes f32, f16, bf16 or q8_0, not {dtype}"
                )));
            }
        };
        Self::new(number, bytes, shape, strides)
    }

    fn new(
        number: NumberType,
        bytes: &'a [u8],
        shape: [usize; 3],
        [token_stride, head_stride]: [usize; 2],
    ) -> Result<Self, Error> {
        let [tokens, heads, head_len] = shape;
        check_limits(heads, head_len)?;
        if !head_len.is_multiple_of(number.block_len()) {
            return Err(Error::Invalid(format!(
                "a head of {head_len} is not whole blocks of {}",
                number.block_len()
            )));
        }
        let end_of = |last_token: usize| {
            let last_head = (heads - 1).checked_mul(head_stride)?;
            let start = last_token.checked_mul(token_stride)?.checked_add(last_head)?;
            start.checked_add(number.size_of(head_len))
        };
        if tokens > 1 && token_stride == 0 {
            return Err(Error::Invalid(format!("{tokens} tokens cannot lie 0 bytes apart")));
        }
        let end = tokens.checked_sub(1).map_or(Some(0), end_of);
        let Some(bytes) = end.and_then(|end| bytes.get(..end)) else {
            return Err(Error::Invalid(format!(
                "{} bytes cannot hold heads of the shape {shape:?}, with tokens {token_stride} bytes apart and heads {head_stride}",
                bytes.len()
            )));
        };
        Ok(Self { number, bytes, shape, token_stride, head_stride })
    }

    /// The number of tokens, that of each one's heads, and their length.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// In bytes.
    pub(super) fn head_stride(&self) -> usize {
        self.head_stride
    }

    /// One head of all tokens from `token` on.
    #[inline(always)]
    pub(super) fn lines(&self, head: usize, token: usize) -> Lines<'a> {
        // Without any token, the strides are arbitrary.
        let start = token * self.token_stride + head.saturating_mul(self.head_stride);
        let values = self.bytes.get(start..).unwrap_or_default();
        Lines { number: self.number, bytes: Grid { values, stride: self.token_stride } }
    }
}

/// How many heads of `head_len` make a row of `width`.
pub(super) fn whole_heads(width: usize, head_len: usize) -> Result<usize, Error> {
    if head_len == 0 || !width.is_multiple_of(head_len) {
        return Err(Error::Invalid(format!("a width of {width} is not whole heads of {head_len}")));
    }
    Ok(width / head_len)
}

pub(super) fn check_limits(heads: usize, head_len: usize) -> Result<(), Error> {
    if (1..=MOST_HEADS).contains(&heads) && (1..=MOST_HEAD_LEN).contains(&head_len) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "attention takes 1 to {MOST_HEADS} heads of 1 to {MOST_HEAD_LEN} numbers, not {heads} of {head_len}"
    )))
}

impl fmt::Debug for Heads<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Heads({:?}, {:?})", self.shape, self.number)
    }
}
