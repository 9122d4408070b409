//! Weights of `[in, out]`, convolutions and stacks of experts.

use packmat_kernels::{Activation, Linear, Product, View};
use packmat_tensor::{Bytes, Codec, Entry, Matrix, Store, StoreWriter, Tensor};

use crate::{check_results, gaussian, in_pool, plain_product, relative_rms, results, targets};

fn encoded(codec: Codec, shape: &[usize]) -> Entry {
    let values = gaussian(shape.iter().product(), 0.3, 1);
    Entry::new("w", Tensor::encode(codec, shape, &values).unwrap())
}

fn transposed(values: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|col| values.iter().skip(col).step_by(cols).copied()).collect()
}

#[test]
fn untransposed_products_match_a_plain_loop() {
    for &codec in Codec::ALL {
        for [depth, width] in [[1, 1], [3, 4100], [260, 67], [35, 384]] {
            let weights = encoded(codec, &[depth, width]);
            let weights = weights.clone().with_scale(0.75 * weights.scale()).unwrap();
            let rows = transposed(&weights.to_f32().unwrap(), width);
            let product = Product::of_view(&weights, View::Untransposed).unwrap();
            assert_eq!(product.shape(), [width, depth]);
            for batch in [1, 2, if depth * width < 15_000 && width < 1000 { 73 } else { 7 }] {
                let x = gaussian(batch * depth, 1.0, 2);
                let expected = plain_product(&x, &rows, depth);
                for target in targets() {
                    let error = relative_rms(&results(product.target(target), &x), &expected);
                    assert!(
                        error < 1e-6,
                        "{codec} {depth}×{width}, batch {batch} on {target}: {error:e}"
                    );
                }
            }
        }
    }
}

#[test]
fn an_untransposed_product_has_the_rows_of_the_transpose() {
    let weights = encoded(Codec::I8, &[40, 300]);
    let rows = transposed(&weights.to_f32().unwrap(), 300);
    let bias = gaussian(300, 1.0, 3);
    let layer = Linear::of_view(&weights, View::Untransposed).unwrap();
    let layer = layer.bias(bias.clone()).unwrap().activation(Activation::Tanh);
    for batch in [1, 5] {
        let x = gaussian(batch * 40, 1.0, 2);
        let sums = plain_product(&x, &rows[131 * 40..270 * 40], 40);
        let biases = bias[131..270].iter().cycle();
        let expected = Vec::from_iter(
            sums.iter().zip(biases).map(|(sum, &bias)| (sum + f64::from(bias)).tanh()),
        );
        check_results(layer.product().slice_rows(131..270).unwrap(), &x, &expected);
    }
    assert_eq!(layer.product().slice_rows(300..300).unwrap().shape(), [0, 40]);

    let mut found = [0.0; 80];
    layer.product().look_up_rows(&[299, 7], &mut found).unwrap();
    assert_eq!(found[..], [&rows[299 * 40..], &rows[7 * 40..8 * 40]].concat());
}

#[test]
fn untransposed_products_do_not_depend_on_the_threads() {
    let weights = encoded(Codec::Bf16, &[300, 900]);
    let product = Product::of_view(&weights, View::Untransposed).unwrap();
    for batch in [1, 3] {
        let x = gaussian(batch * 300, 1.0, 2);
        assert_eq!(in_pool(1, || results(product, &x)), in_pool(3, || results(product, &x)));
    }
}

#[test]
fn empty_untransposed_weights_give_the_bias() {
    let weights = Matrix::new(&[0f32; 0][..], 0, 2).unwrap();
    let mut y = [f32::NAN; 2];
    Product::untransposed(weights).bias(&[1.0, 2.0]).apply(&[], &mut y).unwrap();
    assert_eq!(y, [1.0, 2.0]);
}

#[test]
fn convolutions_and_experts_are_matrices() {
    let weights = encoded(Codec::Nuq, &[5, 7, 33]);
    let values = weights.to_f32().unwrap();
    let patches = gaussian(2 * 231, 1.0, 2);
    let convolution = Product::of_view(&weights, View::Convolution).unwrap();
    check_results(convolution, &patches, &plain_product(&patches, &values, 231));
    let expert = Product::of_view(&weights, View::Expert(3)).unwrap();
    check_results(expert, &patches, &plain_product(&patches, &values[3 * 231..4 * 231], 33));
}

#[test]
fn a_view_that_does_not_fit_shows_the_real_shape() {
    for (shape, view) in [
        (&[5, 7, 33][..], View::Untransposed),
        (&[5, 7, 33], View::Expert(5)),
        (&[5, 7], View::Expert(0)),
        (&[5], View::Convolution),
    ] {
        let error = Product::of_view(&encoded(Codec::F32, shape), view).unwrap_err().to_string();
        assert!(error.contains(&format!("\"w\": its shape is {shape:?}")), "{error}");
    }
    let layer = Linear::new(&encoded(Codec::F32, &[5, 7, 33])).unwrap();
    let error = layer.product().apply(&[0.0; 231], &mut [0.0; 5]).unwrap_err().to_string();
    assert!(error.contains("[5, 7, 33] is multiplied as [35, 33]"), "{error}");
}

#[test]
fn weights_that_are_known_to_have_their_inputs_first_give_the_models_product() {
    let named = |name: &str, shape: &[usize]| encoded(Codec::F32, shape).renamed(name);
    let tensors = [
        named("h.0.attn.c_attn.weight", &[8, 24]),
        named("h.0.attn.c_proj.weight", &[8, 8]),
        // GPTBigCode has the same names for `Linear` layers.
        named("h.1.attn.c_attn.weight", &[24, 8]),
        named("h.1.attn.c_proj.weight", &[8, 8]),
        named("experts.gate_up_proj", &[2, 8, 16]),
        named("experts.down_proj", &[2, 8, 8]),
    ];
    // As release 0.2 wrote such a model.
    let mut writer = StoreWriter::new(Vec::new(), &()).unwrap();
    tensors.iter().for_each(|entry| writer.add(entry).unwrap());
    let model = Store::from_bytes(Bytes::new(writer.finish().unwrap())).unwrap();
    let get = |name| model.get(name).unwrap();

    let x = gaussian(8, 1.0, 5);
    let square = get("h.0.attn.c_proj.weight").to_f32().unwrap();
    let own = plain_product(&x, &transposed(&square, 8), 8);
    check_results(Product::of(get("h.0.attn.c_proj.weight")).unwrap(), &x, &own);
    check_results(
        Product::of(get("h.1.attn.c_proj.weight")).unwrap(),
        &x,
        &plain_product(&x, &square, 8),
    );

    let stack = get("experts.down_proj");
    let second = plain_product(&x, &transposed(&stack.to_f32().unwrap()[64..], 8), 8);
    check_results(Product::of_view(stack, View::Expert(1)).unwrap(), &x, &second);
    assert!(Product::of(stack).unwrap_err().to_string().contains("[in, out]"));
}
