//! Attention over the caller's keys and values. In each struct here, a zero is the default.

use std::ffi::c_void;

use packmat_kernels::attention::{self, Job, KeysAndValues};
use packmat_kernels::tensor::{DType, Ggml, bf16, f16};

use crate::arguments::{Accesses, array, array_mut};
use crate::engine::Engine;
use crate::operands::{
    FloatType, Inputs, PACKMAT_BF16, PACKMAT_F16, PACKMAT_F32, Precision, Results, precision,
    unknown,
};
use crate::status::{Failure, Status, invalid, report};

/// ggml's blocks of 32 bytes with a scale. Only queries, keys and values may have this type.
pub const PACKMAT_Q8_0: FloatType = 3;

/// The queries, the keys or the values of some tokens, at any alignment. During a call, nothing may write
/// between their first byte and their last.
#[repr(C)]
pub struct Heads {
    /// The first number.
    pub values: *const c_void,
    /// The number of tokens.
    pub tokens: usize,
    /// The number of heads of each, up to 65,536.
    pub heads: usize,
    /// The numbers in a head, up to 1,024.
    pub head_len: usize,
    /// The bytes from one token to the next, or 0 for `heads` times the head's stride.
    pub token_stride: usize,
    /// The bytes from one head to the next, or 0 if they follow each other.
    pub head_stride: usize,
    /// The type of the numbers, which may also be PACKMAT_Q8_0.
    pub float_type: FloatType,
}

/// One sequence's `softmax(scale * queries * transposed keys + mask) * values`, for each head. Neighbouring heads of
/// queries share one of the keys and values. The queries belong to the last tokens. One that sees none gives zeros.
#[repr(C)]
pub struct Attention {
    /// Their heads are a multiple of the keys'.
    pub queries: Heads,
    /// Their heads are as long as the queries'.
    pub keys: Heads,
    /// They have the keys' tokens and heads, of any length.
    pub values: Heads,
    /// A row in f32 for each query, in which its heads stand side by side.
    pub results: Results,
    /// How coarsely it may round. PACKMAT_FAST is exact here.
    pub precision: Precision,
    /// Unless this is 0, a query sees no later token.
    pub causal: u32,
    /// Unless this is 0, a query sees only tokens that are less than so many from its own.
    pub window: usize,
    /// What the scores are multiplied by, or 0 for one over the root of a head's length.
    pub scale: f32,
    /// Unless this is 0, each scaled score becomes `soft_cap * tanh(score / soft_cap)`.
    pub soft_cap: f32,
    /// Unless its values are null, they are added to the scores, and minus infinity hides a token. It has a column
    /// for each token, and a row for each query, or for each query of each head in turn.
    pub mask: Inputs,
    /// ALiBi's slope for each head of queries, or null. It multiplies the mask, or else the negative distances.
    pub slopes: *const f32,
    /// For each head of queries, one more score that gathers no value; or null.
    pub sinks: *const f32,
}

/// Computes the attention of `count` sequences, which may differ in all their lengths and settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_attend(
    engine: *mut Engine,
    sequences: *const Attention,
    count: usize,
) -> Status {
    // SAFETY: the caller vouches for the pointers, and all that is read is noted before any is written.
    report(|| unsafe {
        let (mut engine, accesses) = array_mut("engine", engine, 1)?[0].begin();
        let sequences = array("sequences", sequences, count)?;
        let operands = sequences.iter().map(|sequence| sequence.operands(accesses));
        let operands = operands.collect::<Result<Vec<_>, _>>()?;
        let jobs = sequences
            .iter()
            .zip(operands)
            .map(|(sequence, operands)| sequence.job(operands, accesses));
        engine.attend(&mut jobs.collect::<Result<Vec<_>, _>>()?);
        Ok(())
    })
}

struct Operands<'a> {
    attention: attention::Attention<'a>,
    queries: attention::Heads<'a>,
    keys_and_values: KeysAndValues<'a>,
}

impl Attention {
    /// # Safety
    ///
    /// All that it reads must be as the fields say, for `'a`.
    unsafe fn operands<'a>(&self, accesses: &mut Accesses) -> Result<Operands<'a>, Failure> {
        let plain = if self.causal == 0 {
            attention::Attention::full()
        } else {
            attention::Attention::causal()
        };
        let mut attention = plain
            .precision(precision(self.precision)?)
            .window((self.window != 0).then_some(self.window))
            .soft_cap((self.soft_cap != 0.0).then_some(self.soft_cap));
        if self.scale != 0.0 {
            attention = attention.scale(self.scale);
        }
        // SAFETY: the caller vouches for them.
        unsafe {
            let queries = self.queries.view("a query", accesses)?;
            let keys = self.keys.view("a key", accesses)?;
            let values = self.values.view("a value", accesses)?;
            let mut for_each_head = |name, first: *const f32| {
                let numbers = array(name, first, self.queries.heads)?;
                accesses.read(name, numbers).map(|()| numbers)
            };
            if !self.slopes.is_null() {
                attention = attention.alibi(for_each_head("a slope", self.slopes)?);
            }
            if !self.sinks.is_null() {
                attention = attention.sinks(for_each_head("a sink", self.sinks)?);
            }
            if !self.mask.values.is_null() || self.mask.rows != 0 {
                attention = match self.mask.float_type {
                    PACKMAT_F32 => attention.mask(self.mask.view::<f32>("the mask", accesses)?),
                    PACKMAT_F16 => attention.mask(self.mask.view::<f16>("the mask", accesses)?),
                    PACKMAT_BF16 => attention.mask(self.mask.view::<bf16>("the mask", accesses)?),
                    other => return Err(unknown("type of floats", other)),
                };
            }
            Ok(Operands { attention, queries, keys_and_values: KeysAndValues::new(keys, values)? })
        }
    }

    /// # Safety
    ///
    /// The results must be as the fields say for `'a`, and `accesses` must have all that is borrowed.
    unsafe fn job<'a>(
        &self,
        operands: Operands<'a>,
        accesses: &mut Accesses,
    ) -> Result<Job<'a>, Failure> {
        if self.results.float_type != PACKMAT_F32 {
            return Err(invalid("attention's results must be PACKMAT_F32"));
        }
        // SAFETY: the caller vouches for them.
        let results = unsafe { self.results.view(accesses) }?;
        Ok(operands.attention.job(operands.queries, operands.keys_and_values, results)?)
    }
}

impl Heads {
    /// # Safety
    ///
    /// The numbers must be as the fields say, for `'a`.
    unsafe fn view<'a>(
        &self,
        name: &'static str,
        accesses: &mut Accesses,
    ) -> Result<attention::Heads<'a>, Failure> {
        let Self { values, tokens, heads, head_len, .. } = *self;
        let dtype = match self.float_type {
            PACKMAT_F32 => DType::F32,
            PACKMAT_F16 => DType::F16,
            PACKMAT_BF16 => DType::Bf16,
            PACKMAT_Q8_0 => DType::Ggml(Ggml::Q8_0),
            other => return Err(unknown("type of floats", other)),
        };
        // This checks the limits, before anything is computed from the lengths.
        attention::Heads::strided(dtype, &[], [0, heads, head_len], [0, 0])?;
        let head_size = dtype.size_of(head_len);
        let head_stride = if self.head_stride == 0 { head_size } else { self.head_stride };
        let token_stride = if self.token_stride == 0 {
            heads.saturating_mul(head_stride)
        } else {
            self.token_stride
        };
        let token_size = (heads - 1).saturating_mul(head_stride).saturating_add(head_size);
        let size = tokens
            .checked_sub(1)
            .map_or(0, |last| last.saturating_mul(token_stride).saturating_add(token_size));
        // SAFETY: the caller vouches for them.
        let bytes = unsafe { array(name, values.cast(), size) }?;
        accesses.read(name, bytes)?;
        Ok(attention::Heads::strided(
            dtype,
            bytes,
            [tokens, heads, head_len],
            [token_stride, head_stride],
        )?)
    }
}
