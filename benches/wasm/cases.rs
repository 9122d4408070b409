//! The work that `race.mjs` times. WebAssembly has no clock, so each case asks the script for the time.
#![cfg(target_arch = "wasm32")]
#![allow(unsafe_code)]

use std::error::Error;

use packmat_kernels::attention::{Attention, Cache, CacheType};
use packmat_kernels::tensor::{Bytes, Encoding, Entry, PackOptions, Store, Tensor, pack};
use packmat_kernels::{Precision, Product, Rows, RowsMut};

const ROWS: usize = 1536;
const COLS: usize = 384;
const CODECS: [&str; 7] = ["f32", "bf16", "i8", "nuq", "q8_0", "q4_0", "tcq4"];
const SECONDS_FOR_A_CASE: f64 = 0.03;

#[link(wasm_import_module = "runner")]
// SAFETY: those are their types. They only read the module's memory, and check the bounds.
unsafe extern "C" {
    safe fn seconds() -> f64;
    safe fn record(name: *const u8, len: usize, seconds: f64);
}

fn time<E>(name: &str, mut work: impl FnMut() -> Result<(), E>) -> Result<(), E> {
    let end = seconds() + SECONDS_FOR_A_CASE;
    while seconds() < end {
        let start = seconds();
        work()?;
        record(name.as_ptr(), name.len(), seconds() - start);
    }
    Ok(())
}

fn waves(len: usize) -> Vec<f32> {
    (0..len as u64).map(|index| ((index * index % 10_007) as f32).sin()).collect()
}

fn all_cases() -> Result<(), Box<dyn Error>> {
    let weights = Entry::new("w", Tensor::from_values([ROWS, COLS], waves(ROWS * COLS))?);
    let model = Store::default().with_entries([weights])?;
    for codec in CODECS {
        let mut file = Vec::new();
        let options = PackOptions::default().codec(codec.parse::<Encoding>()?);
        pack(&model, &mut file, &options, &())?;
        let packed = Store::from_bytes(Bytes::new(file))?;
        let product = Product::of(packed.get("w")?)?.precision(Precision::Int8);
        for batch in [1, 32] {
            let x = waves(batch * COLS);
            let mut y = vec![0.0; batch * ROWS];
            time(&format!("{codec}, batch {batch}"), || product.apply(&x, &mut y))?;
        }
    }

    let tokens = waves(128 * COLS);
    let tokens = Rows::new(&tokens, COLS)?;
    let mut cache = Cache::new(CacheType::F32, COLS / 64, 64)?;
    cache.push(tokens, tokens)?;
    let mut out = vec![0.0; 128 * COLS];
    time("attention, 128 tokens", || {
        Attention::causal().apply(tokens, &cache, RowsMut::new(&mut out, COLS)?)
    })?;
    Ok(())
}

/// Times each case for a moment.
// SAFETY: nothing else in the module has this name.
#[unsafe(no_mangle)]
pub extern "C" fn take_turn() {
    all_cases().expect("the cases are valid");
}
