//! The race on ggml's own types, in which all contenders multiply the same type.

use packmat_benches::inputs::{COLD_BYTES, gaussian, mapped_copies_of};
use packmat_kernels::Precision;
use packmat_tensor::{Bytes, DType, Entry, Ggml};

use crate::ggml::{Kind, Layout};
use crate::shim::Fork;
use crate::{contenders, ggml_contenders, products};

/// The shim encodes only these, since the lattice types take long.
const DISTINCT_ROWS: usize = 64;

pub fn type_called(name: &str) -> Ggml {
    *Ggml::ALL.iter().find(|codec| codec.name() == name).expect("a type of ggml")
}

pub fn race(name: &str, shape @ [rows, cols]: [usize; 2]) {
    let codec = type_called(name);
    if !cols.is_multiple_of(codec.block_len()) {
        return;
    }
    let weights = gaussian(DISTINCT_ROWS * cols, 0.02).repeat(rows / DISTINCT_ROWS);
    let encoded = Kind { fork: Fork::Llama, name: codec.name() }.encode(&weights, cols);
    let entry = Entry::from_bytes("w", DType::Ggml(codec), shape, Bytes::new(encoded)).unwrap();
    let copies = mapped_copies_of(&entry, COLD_BYTES);
    let mut all = contenders::packmat_on(codec.into(), &copies, &[Precision::Int8]);
    let peer = |layout| ggml_contenders::contender(layout, shape, &weights);
    all.extend(Layout::all_of(codec.name()).filter_map(peer));
    products::keep_checked_rows(&mut all, cols);
    for batch in [1, 4, 8, 256] {
        products::heat(&all, shape, batch, || ());
    }
}
