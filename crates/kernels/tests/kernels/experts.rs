//! The routed product of a mixture of experts.

use packmat_kernels::{Activation, Engine, Linear, Product, Routing, Rows, RowsMut, View, Weights};
use packmat_tensor::{Codec, DType, Entry, Matrix, Store, Tensor, Trellis};

use crate::dense::MODES;
use crate::{gaussian, plain_product, relative_rms, targets, trellis};

const EXPERTS: usize = 5;
const ROWS: usize = 24;
const COLS: usize = 64;

/// A stack's type, its bytes and its values.
fn stacks(rows: usize, cols: usize) -> Vec<(DType, Vec<u8>, Vec<f32>)> {
    let shape @ [rows, _] = [EXPERTS * rows, cols];
    let tensor = Tensor::encode(Codec::I8, shape, &gaussian(rows * cols, 0.1, 1)).unwrap();
    let stream = tensor.stream().unwrap().with_scale(1.0);
    let coded = trellis::random(Trellis::Tcq4, rows, cols);
    vec![
        (DType::I8, stream.origin().0.to_vec(), stream.to_vec(Default::default())),
        (
            coded.dtype(),
            trellis::random_bytes(Trellis::Tcq4, rows, cols).1,
            coded.to_f32().unwrap(),
        ),
        #[cfg(feature = "gguf")]
        {
            let codec = packmat_tensor::Ggml::Q4_0;
            let values = crate::ggml::random(codec, shape).to_f32().unwrap();
            (DType::Ggml(codec), crate::ggml::random_bytes(codec, shape), values)
        },
    ]
}

/// Two for each token. Expert 1 gets most, and expert 2 none.
fn uneven_choices(tokens: usize) -> Vec<u32> {
    (0..tokens).flat_map(|token| [[4, 0, 1, 3][token % 4], 1]).collect()
}

/// `x` has a row for every `choices_per_row` choices.
fn plain_routed(x: &[f32], values: &[f32], choices: &[u32], choices_per_row: usize) -> Vec<f64> {
    let len = values.len() / EXPERTS;
    let of_choice = |(at, &expert): (usize, &u32)| {
        plain_product(
            &x[at / choices_per_row * COLS..][..COLS],
            &values[expert as usize * len..][..len],
            COLS,
        )
    };
    choices.iter().enumerate().flat_map(of_choice).collect()
}

fn routed(engine: &mut Engine<'_>, product: Product<'_>, x: &[f32], choices: &[u32]) -> Vec<f32> {
    let [rows, cols] = product.shape();
    let mut y = vec![f32::NAN; choices.len() * rows];
    let output = product.to(RowsMut::new(&mut y, rows).unwrap());
    engine
        .multiply_routed(Rows::new(x, cols).unwrap(), Routing::new(choices, 2).unwrap(), output)
        .unwrap();
    y
}

#[test]
fn each_choice_gets_its_experts_product_and_bias() {
    let bias = gaussian(EXPERTS * ROWS, 1.0, 2);
    for (dtype, bytes, values) in stacks(ROWS, COLS) {
        let stack =
            Weights::new(dtype, &bytes, [EXPERTS * ROWS, COLS]).unwrap().experts(EXPERTS).unwrap();
        for (tokens, choices_per_row) in [(0, 2), (1, 2), (1, 1), (19, 2), (19, 1)] {
            let choices = uneven_choices(tokens);
            let x = gaussian(choices.len() / choices_per_row * COLS, 1.0, 3);
            let mut expected = plain_routed(&x, &values, &choices, choices_per_row);
            let biases = choices.iter().flat_map(|&expert| &bias[expert as usize * ROWS..][..ROWS]);
            expected.iter_mut().zip(biases).for_each(|(sum, &bias)| *sum += f64::from(bias));
            for (target, (precision, bound)) in targets().zip(MODES.into_iter().rev().cycle()) {
                let product = Product::new(stack).bias(&bias).target(target).precision(precision);
                let y = routed(&mut Engine::new(), product, &x, &choices);
                assert!(relative_rms(&y, &expected) <= bound, "{product:?}, {tokens} tokens");
            }
        }
    }
}

#[test]
fn experts_may_be_tensors_of_their_own_in_any_types() {
    let in_codec = |codec, seed| {
        Entry::new(
            "w",
            Tensor::encode(codec, [ROWS, COLS], &gaussian(ROWS * COLS, 0.1, seed)).unwrap(),
        )
    };
    let coded = |codec| trellis::random(codec, ROWS, COLS);
    let experts = vec![
        in_codec(Codec::I8, 1),
        coded(Trellis::Tcq4),
        in_codec(Codec::Sfp, 2),
        coded(Trellis::Tcq3),
        in_codec(Codec::F32, 3),
    ];
    let values = Vec::from_iter(experts.iter().flat_map(|expert| expert.to_f32().unwrap()));
    let stack = Linear::of_experts(experts.clone()).unwrap();
    let choices = uneven_choices(19);
    let x = gaussian(19 * COLS, 1.0, 3);
    let y = routed(&mut Engine::new(), stack.product(), &x, &choices);
    assert!(relative_rms(&y, &plain_routed(&x, &values, &choices, 2)) < 1e-6);

    let last = crate::results(stack.product().of_expert(4).unwrap(), &x);
    assert_eq!(last, crate::results(Product::of(&experts[4]).unwrap(), &x));
    assert!(stack.product().of_expert(5).is_err());
    assert!(stack.product().slice_rows(0..8).is_err());
    assert!(stack.product().apply(&x, &mut vec![0.0; 19 * ROWS]).is_err());
    let misfit = experts[0].clone().reshaped([COLS, ROWS]).unwrap().renamed("misfit");
    let error = Linear::of_experts(vec![experts[0].clone(), misfit]).unwrap_err();
    assert!(error.to_string().contains("misfit"), "{error}");
    assert!(Linear::of_experts(Vec::new()).is_err());
}

#[test]
fn a_gap_keeps_its_row_and_is_an_error_unless_gaps_are_allowed() {
    let stack = Weights::from(Matrix::new(&[1.0f32, 10.0][..], 2, 1).unwrap()).experts(2).unwrap();
    let multiply = |routing: Routing<'_>| {
        let mut y = [7.0; 4];
        let output = Product::new(stack).to(RowsMut::new(&mut y, 1).unwrap());
        Engine::new().multiply_routed(Rows::new(&[2.0, 3.0], 1)?, routing, output).map(|()| y)
    };
    let routing = Routing::new(&[u32::MAX, 1, 0, u32::MAX], 2).unwrap();
    assert_eq!(multiply(routing.with_gaps()).unwrap(), [7.0, 20.0, 3.0, 7.0]);
    assert!(multiply(routing).is_err());
    assert!(multiply(Routing::new(&[0, 1, 2, 0], 2).unwrap().with_gaps()).is_err());
    assert_eq!(multiply(Routing::new(&[u32::MAX; 4], 2).unwrap().with_gaps()).unwrap(), [7.0; 4]);
}

#[test]
fn the_halves_of_a_fused_stack_gate_each_other() {
    const HALF: usize = ROWS / 2;
    let bias = gaussian(EXPERTS * ROWS, 1.0, 2);
    let choices = uneven_choices(140);
    let x = gaussian(140 * COLS, 1.0, 3);
    for (dtype, bytes, values) in stacks(ROWS, COLS) {
        let stack =
            Weights::new(dtype, &bytes, [EXPERTS * ROWS, COLS]).unwrap().experts(EXPERTS).unwrap();
        let [gate, up] = [0..HALF, HALF..ROWS]
            .map(|rows| Product::new(stack).bias(&bias).slice_rows(rows).unwrap());
        let mut y = vec![f32::NAN; choices.len() * HALF];
        let output =
            up.to(RowsMut::new(&mut y, HALF).unwrap()).gated_by(gate.activation(Activation::Relu));
        Engine::new()
            .multiply_routed(
                Rows::new(&x, COLS).unwrap(),
                Routing::new(&choices, 2).unwrap(),
                output,
            )
            .unwrap();

        let sums = plain_routed(&x, &values, &choices, 2);
        let result = |choice: usize, row: usize| {
            sums[choice * ROWS + row] + f64::from(bias[choices[choice] as usize * ROWS + row])
        };
        let expected = (0..y.len())
            .map(|at| result(at / HALF, at % HALF).max(0.0) * result(at / HALF, HALF + at % HALF));
        assert!(relative_rms(&y, &Vec::from_iter(expected)) < 1e-6, "{dtype}");
    }
}

#[test]
fn a_stack_of_a_model_may_have_its_inputs_first() {
    let values = gaussian(EXPERTS * COLS * ROWS, 1.0, 1);
    let stack = |name, shape: [usize; 3]| {
        Entry::new(
            name,
            Tensor::from_values(shape, values[..shape.iter().product()].to_vec()).unwrap(),
        )
    };
    let entries = [
        stack("gate_up_proj", [EXPERTS, COLS, ROWS]),
        stack("down_proj", [EXPERTS, ROWS / 2, COLS]),
    ];
    let store = Store::default().with_entries(entries).unwrap().with_inputs_first_marked(|_| None);
    let turned = (0..values.len())
        .map(|at| values[(at / COLS / ROWS * COLS + at % COLS) * ROWS + at / COLS % ROWS]);
    let (x, choices) = (gaussian(7 * COLS, 1.0, 2), uneven_choices(7));
    let expected = plain_routed(&x, &Vec::from_iter(turned), &choices, 2);

    let product = Product::of_view(store.get("gate_up_proj").unwrap(), View::Experts).unwrap();
    assert!(relative_rms(&routed(&mut Engine::new(), product, &x, &choices), &expected) < 1e-6);
    let last = routed(&mut Engine::new(), product.slice_rows(20..ROWS).unwrap(), &x, &choices);
    let expected = Vec::from_iter(expected.chunks(ROWS).flat_map(|row| &row[20..]).copied());
    assert!(relative_rms(&last, &expected) < 1e-6);
}

#[test]
#[cfg(not(target_arch = "wasm32"))]
fn any_routing_is_shared_in_one_parallel_region() {
    for (dtype, bytes, _) in stacks(520, 256) {
        let stack =
            Weights::new(dtype, &bytes, [EXPERTS * 520, 256]).unwrap().experts(EXPERTS).unwrap();
        let product = Product::new(stack).precision(packmat_kernels::Precision::Int8);
        for choices in [vec![3, 3], uneven_choices(1), uneven_choices(15)] {
            let x = gaussian(choices.len() / 2 * 256, 1.0, 3);
            let (_, regions) = crate::sharing::check_sharing(|mut engine| {
                routed(&mut engine, product, &x, &choices)
            });
            assert_eq!(regions, 1);
        }
    }
}

#[test]
fn wrong_routings_are_refused_and_write_nothing() {
    let ones = [1.0f32; 12];
    let matrix = Weights::from(Matrix::new(&ones[..], 6, 2).unwrap());
    let stack = Product::new(matrix.experts(3).unwrap());
    let mut y = [0.0; 8];
    let mut refusal = |product: Product<'_>, gate: Product<'_>, tokens: usize, choices: &[u32]| {
        let output = product.to(RowsMut::new(&mut y, 2).unwrap()).gated_by(gate);
        let x = Rows::new(&ones[..2 * tokens], 2).unwrap();
        let routed = Routing::new(choices, 2)
            .and_then(|routing| Engine::new().multiply_routed(x, routing, output));
        routed.unwrap_err().to_string()
    };
    let single = Product::new(matrix).slice_rows(0..2).unwrap();
    for (message, cause) in [
        (refusal(stack, stack, 2, &[0, 1, 2, 3]), "token 1 chose expert 3, but the stack has 3"),
        (refusal(stack, stack, 2, &[0, 1, 2]), "3 choices"),
        (refusal(stack, stack, 3, &[0, 1, 2, 0]), "the input"),
        (refusal(stack, stack, 1, &[0, 1]), "the output"),
        (refusal(stack, single, 2, &[0; 4]), "experts"),
        (refusal(stack.bias(&ones[..2]), stack, 2, &[0; 4]), "the bias"),
        (stack.apply(&ones[..2], &mut [0.0; 2]).unwrap_err().to_string(), "routed"),
    ] {
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(y, [0.0; 8]);
}
