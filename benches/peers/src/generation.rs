//! llama.cpp's speed of generation, on the weights of a packed model.

use std::ffi::{CString, c_char};
use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use packmat_formats::gguf;
use packmat_tensor::{Codec, PackOptions, Store};
use serde_json::json;

use crate::shim::Fork;

type Quantize = unsafe extern "C" fn(
    f32_path: *const c_char,
    q8_path: *const c_char,
    q4_path: *const c_char,
) -> bool;
type Generate = unsafe extern "C" fn(path: *const c_char, steps: i32, threads: i32) -> f64;

fn write_in_f32(model: &Path, output: &Path) {
    let options = PackOptions::default().codec(Codec::F32);
    let converted = gguf::convert(&Store::open(model).unwrap(), &options).unwrap();
    let file = BufWriter::new(File::create(output).unwrap());
    gguf::pack(&converted.store, file, &converted.options, &()).unwrap();
}

pub fn llama_cpp(model: &Path) {
    let shim = Fork::Llama.load();
    let folder = tempfile::tempdir().unwrap();
    let paths = ["f32", "Q8_0", "Q4_0"].map(|name| folder.path().join(name));
    write_in_f32(model, &paths[0]);
    let paths = paths.map(|path| CString::new(path.to_str().unwrap()).unwrap());
    // SAFETY: that is its type, and the paths end in NUL.
    assert!(unsafe {
        let quantize = shim.function::<Quantize>("shim_quantize");
        quantize(paths[0].as_ptr(), paths[1].as_ptr(), paths[2].as_ptr())
    });
    for (kind, path) in ["Q8_0", "Q4_0"].into_iter().zip(&paths[1..]) {
        // SAFETY: the path ends in NUL.
        let generate = |threads| unsafe {
            shim.function::<Generate>("shim_generate")(path.as_ptr(), 64, threads)
        };
        let best = |threads| generate(threads).max(generate(threads));
        println!("{}", json!({ "kind": kind, "tokens_per_second": [best(1), best(2)] }));
    }
}
