//! llama.cpp's importance matrices, and statistics under either world's names.

use packmat_formats::open_calibration;
use packmat_tensor::{Calibration, Ggml, PackOptions, Store};

use super::{rewritten, sample};
use crate::{assert_fails, data, packed};

fn with(calibration: Option<Calibration>) -> PackOptions {
    calibration.into_iter().fold(PackOptions::default().codec(Ggml::Q4_0), PackOptions::calibration)
}

#[test]
fn both_forms_give_the_mean_squares_for_models_in_both_worlds() {
    const GGUF_NAME: &str = "blk.1.ffn_down.weight";
    let decoded = |store: Store, name: &str| store.get(name).unwrap().to_f32().unwrap();
    let from_gguf =
        |options| decoded(rewritten(&sample("models/llama/model.gguf"), &options), GGUF_NAME);
    let expected = from_gguf(with(Some(Calibration::new(sample("imatrix/means.safetensors")))));
    assert_ne!(expected, from_gguf(with(None)));

    for name in ["imatrix.gguf", "imatrix.dat"] {
        let options = with(Some(
            open_calibration(data("gguf/imatrix").join(name), &Default::default()).unwrap(),
        ));
        let folder = sample("models/llama");
        let in_sbs = Store::from_bytes(packed(&folder, &options)).unwrap();
        assert_eq!(decoded(in_sbs, "model.layers.1.mlp.down_proj.weight"), expected, "{name}");
        assert_eq!(decoded(rewritten(&folder, &options), GGUF_NAME), expected, "{name}");
        assert_eq!(from_gguf(options), expected, "{name}");
    }
    assert_fails(
        open_calibration(data("gguf/imatrix/text.txt"), &Default::default()),
        "format is unknown",
    );
}
