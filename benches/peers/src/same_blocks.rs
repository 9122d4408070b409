//! The race on ggml's own types, in which all contenders multiply the same type.

use packmat_benches::inputs::{COLD_BYTES, gaussian, mapped_copies_of};
use packmat_kernels::Precision;
use packmat_tensor::{Bytes, DType, Entry, Ggml};

use crate::ggml::{Kind, Layout};
use crate::shim::Fork;
use crate::{contenders, ggml_contenders, products};

/// The shim encodes only these, since the lattice types take long.
const DISTINCT_ROWS: usize = 64;

pub fn race(name: &str, shape @ [rows, cols]: [usize; 2]) {
    let codec = *Ggml::ALL.iter().find(|codec| codec.name() == name).expect("a type of ggml");
    if !cols.is_multiple_of(codec.block_len()) {
        return;
    }
    let weights = gaussian(DISTINCT_ROWS * cols, 0.02).repeat(rows / DISTINCT_ROWS);
    let encoded = Kind { fork: Fork::Llama, name: codec.name() }.encode(&weights, cols);
    let entry = Entry::from_bytes("w", DType::Ggml(codec), shape, Bytes::new(encoded)).unwrap();
    let copies = mapped_copies_of(&entry, COLD_BYTES);
    let mut all = contenders::packmat_on(codec.into(), &copies, &[Precision::Int8]);
    // These are what ik_llama.cpp turns the type into as it loads a model, if it is asked to. For IQ1,
    // such names are those of other formats.
    let suffixes = ["_r4", "_r8"].into_iter().filter(|_| !name.starts_with("iq1"));
    let interleaved = suffixes.map(|suffix| &*format!("{name}{suffix}").leak());
    let of_ik = interleaved.chain([codec.name()]).map(|name| Layout::stored(Fork::Ik, name));
    let layouts = [Layout::stored(Fork::Llama, codec.name()), Layout::repacked(codec.name())];
    all.extend(
        layouts
            .into_iter()
            .chain(of_ik)
            .filter(|layout| layout.kind.exists())
            .filter_map(|layout| ggml_contenders::contender(layout, shape, &weights)),
    );
    products::keep_checked_rows(&mut all, cols);
    for batch in [1, 4, 8, 256] {
        products::heat(&all, shape, batch, || ());
    }
}
