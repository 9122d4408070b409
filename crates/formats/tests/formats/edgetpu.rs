use packmat_formats::edgetpu::{self, Layer};
use packmat_tensor::Target;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{assert_fails, list, number, read_json, reference, text, tflite};

fn check_hashes(layer: &Layer, expected: &Value) {
    let mut state = 1u32;
    let mut next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    let padded: Vec<u8> = (0..number(&expected["padded_size"])).map(|_| next()).collect();
    let mut dense = vec![0; number(&expected["dense_size"])];
    for target in Target::supported() {
        for (plan, key) in
            [(layer.layout().plan(), "relayout_sha256"), (layer.plan().clone(), "final_sha256")]
        {
            dense.fill(0);
            plan.target(target).to_dense(&padded, &mut dense).unwrap();
            assert_eq!(
                format!("{:x}", Sha256::digest(&dense)),
                expected[key],
                "{} on {target}",
                expected["id"]
            );
        }
    }
}

#[test]
#[ignore = "needs PACKMAT_REFERENCE"]
fn reference_layers_give_their_hashes_or_are_refused() {
    let layers = read_json(reference("edgetpu/layers.json"));
    let valid: Vec<_> =
        ["real", "synthetic", "defects"].iter().flat_map(|kind| list(&layers[kind])).collect();
    assert_eq!((valid.len(), list(&layers["invalid"]).len()), (172, 12));
    for spec in valid {
        let operators = edgetpu::read(&tflite::model(&[spec], &[0]))
            .unwrap_or_else(|error| panic!("{}: {error}", spec["id"]));
        check_hashes(&operators[0].outputs[0], spec);
    }
    for spec in list(&layers["invalid"]) {
        assert_fails(edgetpu::read(&tflite::model(&[spec], &[0])), "damaged");
    }
}

#[test]
#[ignore = "needs PACKMAT_REFERENCE"]
fn compiled_models_are_read() {
    let layers = read_json(reference("edgetpu/layers.json"));
    assert_eq!(list(&layers["files"]).len(), 3);
    for file in list(&layers["files"]) {
        let operators =
            edgetpu::read(&std::fs::read(reference("edgetpu").join(text(&file["file"]))).unwrap())
                .unwrap();
        assert_eq!(operators.len(), list(&file["ops"]).len());
        for (operator, expected) in operators.iter().zip(list(&file["ops"])) {
            for (layers, expected) in
                [(&operator.inputs, &expected["inputs"]), (&operator.outputs, &expected["outputs"])]
            {
                assert_eq!(layers.len(), list(expected).len());
                for (layer, expected) in layers.iter().zip(list(expected)) {
                    assert_eq!(
                        (layer.name(), layer.data_type() as usize),
                        (text(&expected["name"]), number(&expected["data_type"]))
                    );
                    assert_eq!(layer.layout().padded_bytes(), number(&expected["size_bytes"]));
                    assert_eq!(
                        layer.quantization().scale,
                        expected["dequantization_factor"].as_f64().unwrap() as f32
                    );
                }
            }
            operator
                .outputs
                .iter()
                .zip(list(&expected["outputs"]))
                .for_each(|(layer, expected)| check_hashes(layer, expected));
        }
    }
}

#[test]
fn operators_executables_signs_and_inputs() {
    let [tiled, sliced] = tflite::sample_layers();
    for kinds in [&[0][..], &[2, 1], &[1, 0, 2]] {
        let operators = edgetpu::read(&tflite::model(&[&tiled, &sliced], kinds)).unwrap();
        let output = &operators[0].outputs[0];
        let padded = (120..136).collect::<Vec<u8>>();
        let signed = [-8, -7, -6, 0, 1, 2, -4, -3, -2, 4, 5, 6];
        assert_eq!(output.to_tensor(&padded).unwrap().values::<i8>().unwrap(), signed);
        assert_eq!(
            output.dequantize(&padded).unwrap().values::<f32>().unwrap(),
            signed.map(|q| f32::from(q - 2) * 0.5)
        );
        assert_fails(output.to_tensor(&padded[1..]), "16 bytes");

        let input = &operators[1].inputs[0];
        assert_eq!(**input.shape(), [2, 2, 3]);
        let execution =
            [[1, 0x81]; 6].as_flattened().iter().copied().chain([0; 4]).collect::<Vec<u8>>();
        for values in [&[1; 24][..], &[1; 32]] {
            assert_eq!(*input.prepare_input(values).unwrap(), execution.repeat(2));
        }
    }
}

#[test]
fn uncompiled_and_damaged_models_say_which() {
    let [tiled, _] = tflite::sample_layers();
    assert_fails(edgetpu::read(&tflite::model(&[], &[0])), "not compiled");
    assert_fails(edgetpu::read(&tflite::model(&[&tiled], &[0, 0])), "damaged");
    let whole = tflite::model(&[&tiled], &[0]);
    (0..whole.len()).for_each(|len| assert_fails(edgetpu::read(&whole[..len]), "truncated"));
}
