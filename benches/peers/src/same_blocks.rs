//! The race on ggml's own types, in which all contenders multiply the same type.

use packmat_benches::inputs::{COLD_BYTES, gaussian, mapped_copies_of};
use packmat_kernels::Precision;
use packmat_tensor::{Bytes, DType, Entry, Ggml};

use crate::ggml::{Kind, Layout};
use crate::shim::Fork;
use crate::{contenders, ggml_contenders, products};

pub fn race(name: &str, shape @ [rows, cols]: [usize; 2]) {
    let codec = *Ggml::ALL.iter().find(|codec| codec.name() == name).expect("a type of ggml");
    if !cols.is_multiple_of(codec.block_len()) {
        return;
    }
    let weights = gaussian(rows * cols, 0.02);
    let encoded = Kind { fork: Fork::Llama, name: codec.name() }.encode(&weights, cols);
    let entry = Entry::from_bytes("w", DType::Ggml(codec), shape, Bytes::new(encoded)).unwrap();
    let copies = mapped_copies_of(&entry, COLD_BYTES);
    let mut all = contenders::packmat_on(codec.into(), &copies, &[Precision::Int8]);
    let layouts = [
        Layout::stored(Fork::Llama, codec.name()),
        Layout::repacked(codec.name()),
        Layout::stored(Fork::Ik, codec.name()),
    ];
    all.extend(
        layouts
            .into_iter()
            .filter_map(|layout| ggml_contenders::contender(layout, shape, &weights)),
    );
    products::keep_checked_rows(&mut all, cols);
    for batch in [1, 4, 8, 256] {
        products::heat(&all, shape, batch, || ());
    }
}
