//! Weights from the caller's own bytes.

use packmat_kernels::{Product, Rows, RowsMut, Weights};
use packmat_tensor::{Codec, DType, Ggml, Tensor, Trellis};

use crate::{check_results, gaussian, plain_product, trellis};

const SHAPE: [usize; 2] = [37, 256];

#[track_caller]
fn check(weights: Weights<'_>, values: &[f32]) {
    assert_eq!(weights.shape(), SHAPE);
    for batch in [1, 17] {
        let x = gaussian(batch * SHAPE[1], 1.0, 1);
        check_results(Product::new(weights), &x, &plain_product(&x, values, SHAPE[1]));
    }
    let mut last = vec![0.0; SHAPE[1]];
    Product::new(weights).look_up_rows(&[36], &mut last).unwrap();
    assert_eq!(last, values[36 * SHAPE[1]..]);
}

/// The gaps hold what is NaN in every type, and the last row has none.
#[track_caller]
fn check_with_gaps(dtype: DType, bytes: &[u8], gap: usize, values: &[f32]) {
    check(Weights::new(dtype, bytes, SHAPE).unwrap(), values);
    let row_bytes = bytes.len() / SHAPE[0];
    let rows = Vec::from_iter(bytes.chunks(row_bytes));
    let spread = [&[0], &rows.join(&vec![0xFF; gap][..])[..]].concat();
    check(Weights::strided(dtype, &spread[1..], SHAPE, row_bytes + gap).unwrap(), values);
}

#[test]
fn a_codecs_rows_may_lie_apart_and_unaligned() {
    for codec in [Codec::F16, Codec::I8] {
        let values = gaussian(SHAPE[0] * SHAPE[1], 0.1, 2);
        let tensor = Tensor::encode(codec, SHAPE, &values).unwrap();
        let stream = tensor.stream().unwrap().with_scale(1.0);
        let values = stream.to_vec(Default::default());
        let gap = codec.stream_bytes(codec.group_len());
        check_with_gaps(codec.into(), stream.origin().0, gap, &values);
    }
}

#[test]
#[cfg(feature = "gguf")]
fn so_may_those_of_ggmls_types() {
    for codec in [Ggml::Q4_0, Ggml::Q6_K] {
        let values = crate::ggml::random(codec, SHAPE).to_f32().unwrap();
        check_with_gaps(DType::Ggml(codec), &crate::ggml::random_bytes(codec, SHAPE), 7, &values);
    }
}

#[test]
fn a_trellis_matrix_tells_its_kept_columns_by_its_size() {
    let (_, bytes) = trellis::random_bytes(Trellis::Tcq3, SHAPE[0], SHAPE[1]);
    let values = trellis::random(Trellis::Tcq3, SHAPE[0], SHAPE[1]).to_f32().unwrap();
    check(Weights::new(DType::Trellis(Trellis::Tcq3), &bytes, SHAPE).unwrap(), &values);
    assert!(Weights::new(DType::Trellis(Trellis::Tcq3), &bytes[1..], SHAPE).is_err());
}

#[test]
fn bytes_that_do_not_fit_are_refused() {
    let bytes = [0; 544];
    let q8_0 = DType::Ggml(Ggml::Q8_0);
    let refusals = [
        (Weights::new(DType::F32, &bytes, [2, 64]), "544"),
        (Weights::new(DType::F32, &bytes, [usize::MAX, 2]), "544"),
        (Weights::new(DType::F64, &bytes, [8, 17]), "cannot be multiplied"),
        (Weights::strided(DType::F32, &bytes, [2, 64], 300), "cannot hold"),
        (Weights::strided(DType::F32, &bytes, [3, 1], usize::MAX), "cannot hold"),
        (Weights::strided(DType::F32, &bytes, [2, 64], 128), "overlap"),
        (Weights::strided(DType::F32, &bytes, [2, 64], 258), "whole groups"),
        (Weights::strided(DType::Trellis(Trellis::Tcq4), &bytes, [2, 64], 32), "no stride"),
        (Weights::new(DType::F32, &bytes, [8, 17]).and_then(|all| all.experts(3)), "3 experts"),
        (Weights::new(DType::F32, &bytes, [8, 17]).and_then(|all| all.experts(0)), "0 experts"),
        (
            Weights::new(DType::F32, &[], [1 << 30, 0]).and_then(|all| all.experts(1 << 30)),
            "experts in a stack",
        ),
        (Weights::new(DType::Trellis(Trellis::Tcq4), &[], [0, 65_600]), "trellis-coded row"),
    ];
    for (result, cause) in refusals {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(Weights::new(q8_0, &bytes, [1, 500]).is_err());
    assert!(Weights::new(q8_0, &bytes, [3, 128]).is_err());
    assert!(Weights::new(DType::Ggml(Ggml::Q8_1), &bytes[..36], [1, 32]).is_err());
}

#[test]
fn sizes_that_no_buffer_bounds_do_not_overflow() {
    let endless = Product::new(Weights::new(DType::F32, &[], [0, usize::MAX]).unwrap());
    assert!(endless.apply(&[], &mut []).unwrap_err().to_string().contains("length of a row"));
    assert!(RowsMut::<f32>::new(&mut [], usize::MAX).is_err());

    let bytes = 2.0f32.to_le_bytes();
    let double = Product::new(Weights::new(DType::F32, &bytes, [1, 1]).unwrap());
    let mut y = [0.0f32];
    let x = Rows::strided(&[3.0f32], [1, 1], usize::MAX).unwrap();
    double.apply_to_rows(x, RowsMut::strided(&mut y, [1, 1], usize::MAX).unwrap()).unwrap();
    assert_eq!(y, [6.0]);
}
