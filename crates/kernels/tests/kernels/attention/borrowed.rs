//! The caller's own keys and values, and several sequences in one call.

use packmat_kernels::attention::{Heads, KeysAndValues};
use packmat_kernels::tensor::{DType, Ggml, bf16, f16};
use packmat_kernels::{Engine, Precision, RowsMut, Target};

use super::{Case, Operands, SMALL};
use crate::in_pool;

const Q8_0: DType = DType::Ggml(Ggml::Q8_0);

/// Multiples of an eighth, which every type holds without loss.
fn in_eighths(mut operands: Operands) -> Operands {
    for number in operands.keys.iter_mut().chain(&mut operands.values) {
        *number = (8.0 * *number).round().clamp(-127.0, 127.0) / 8.0;
    }
    operands
}

fn bytes_of(dtype: DType, head: &[f32]) -> Vec<u8> {
    let numbers = head.iter().copied();
    match dtype {
        DType::F32 => numbers.flat_map(f32::to_le_bytes).collect(),
        DType::F16 => numbers.flat_map(|number| f16::from_f32(number).to_le_bytes()).collect(),
        DType::Bf16 => numbers.flat_map(|number| bf16::from_f32(number).to_le_bytes()).collect(),
        _ => head
            .chunks(32)
            .flat_map(|block| {
                let quants = block.iter().map(|number| ((8.0 * number) as i8).cast_unsigned());
                f16::from_f32(0.125).to_le_bytes().into_iter().chain(quants)
            })
            .collect(),
    }
}

#[derive(Clone, Copy)]
enum Order {
    ByHead,
    /// A token's heads lie side by side.
    ByToken,
}

/// Before each line stands a byte that would make NaN of it. So nothing is aligned.
struct Stored {
    dtype: DType,
    bytes: Vec<u8>,
    shape: [usize; 3],
    strides: [usize; 2],
}

impl Stored {
    fn new(
        dtype: DType,
        order: Order,
        numbers: &[f32],
        shape @ [tokens, heads, len]: [usize; 3],
    ) -> Self {
        let size = dtype.size_of(len);
        let strides = match order {
            Order::ByHead => [1 + size, tokens * (1 + size)],
            Order::ByToken => [1 + heads * size, size],
        };
        let mut bytes = vec![0xFF; tokens * heads * (1 + size)];
        for (index, head) in numbers.chunks(len).enumerate() {
            let start = 1 + index / heads * strides[0] + index % heads * strides[1];
            bytes[start..][..size].copy_from_slice(&bytes_of(dtype, head));
        }
        Self { dtype, bytes, shape, strides }
    }

    fn heads(&self) -> Heads<'_> {
        Heads::strided(self.dtype, &self.bytes[1..], self.shape, self.strides).unwrap()
    }
}

#[test]
fn every_type_and_width_matches_f64() {
    for (key_type, head_len, value_type, value_len) in [
        (DType::F16, 64, DType::F16, 32),
        (DType::Bf16, 32, DType::F32, 96),
        (Q8_0, 64, DType::Bf16, 32),
        (DType::F32, 40, Q8_0, 64),
        (DType::F16, 7, DType::Bf16, 19),
    ] {
        for [queries, heads] in [[1, 2], [1, 6], [5, 2], [7, 4]] {
            let case = Case {
                queries,
                heads,
                shared_heads: 2,
                head_len,
                value_len: Some(value_len),
                ..SMALL
            };
            let operands = in_eighths(case.operands());
            for order in [Order::ByHead, Order::ByToken] {
                let keys = Stored::new(key_type, order, &operands.keys, [case.tokens, 2, head_len]);
                let values =
                    Stored::new(value_type, order, &operands.values, [case.tokens, 2, value_len]);
                case.check_on(
                    &operands,
                    [KeysAndValues::new(keys.heads(), values.heads()).unwrap()],
                );
            }
        }
    }
}

/// Those share a block, or fill several unevenly.
#[test]
fn few_queries_on_many_heads_match_f64() {
    for [queries, group, shared_heads] in [[1, 1, 29], [1, 4, 7], [1, 7, 4], [2, 5, 3], [4, 3, 3]] {
        let heads = group * shared_heads;
        let slopes = Some(Vec::from_iter((0..heads).map(|head| head as f32 / 100.0)));
        Case { queries, heads, shared_heads, head_len: 32, window: Some(61), slopes, ..SMALL }
            .check();
    }
}

#[test]
fn picked_tokens_match_f64() {
    let all = Case { tokens: 300, head_len: 32, ..SMALL };
    let stored = all.operands();
    // A page in one piece, a scattered one, and one with gaps.
    let picks =
        Vec::from_iter((200..264).chain((0..64).map(|at| at * 37 % 300)).chain([5, -1, 299, -7]));
    let picked = |numbers: &[f32]| {
        let token = |&pick: &i32| {
            usize::try_from(pick).map_or(&[0.0; 32][..], |pick| &numbers[32 * pick..][..32])
        };
        Vec::from_iter(picks.iter().flat_map(token).copied())
    };
    for queries in [1, 9] {
        let case = Case { queries, tokens: picks.len(), ..all.clone() };
        let operands = Operands {
            keys: picked(&stored.keys),
            values: picked(&stored.values),
            ..case.operands()
        };
        case.check_on(&operands, [all.borrowed(&stored).pick(&picks).unwrap()]);
    }
}

#[test]
fn sequences_in_one_call_give_what_each_gives_alone() {
    let cases = [
        Case { queries: 1, tokens: 1100, ..SMALL },
        Case { queries: 0, ..SMALL },
        Case { queries: 50, heads: 14, shared_heads: 2, precision: Precision::Int8, ..SMALL },
        Case { is_causal: false, tokens: 3, head_len: 5, ..SMALL },
    ];
    let operands = cases.each_ref().map(Case::operands);
    let both = || cases.iter().zip(&operands);
    let alone = |(case, own): (&Case, &Operands)| {
        case.results(Target::default(), &own.queries, case.borrowed(own))
    };
    let expected = in_pool(1, || Vec::from_iter(both().map(alone)));
    let mut got = Vec::from_iter(expected.iter().map(|results| vec![f32::NAN; results.len()]));
    let mut jobs = Vec::from_iter(both().zip(&mut got).map(|((case, own), out)| {
        let out = RowsMut::new(out, case.heads * case.head_len).unwrap();
        case.attention(Target::default())
            .job(case.queries(&own.queries), case.borrowed(own), out)
            .unwrap()
    }));
    in_pool(3, || Engine::new().attend(&mut jobs));
    assert_eq!(got, expected);
}
