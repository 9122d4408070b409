//! What a call allocates, and who keeps it. It is a binary of its own, since it counts all allocations.

#![cfg(all(feature = "gguf", not(target_arch = "wasm32")))]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use packmat_kernels::attention::{Attention, Heads, KeysAndValues};
use packmat_kernels::tensor::{DType, Ggml};
use packmat_kernels::{
    Activation, Convolution, Engine, Precision, Product, Routing, Rows, RowsMut, Threads, Weights,
    Workspace,
};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static HELD_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD_BYTES.set(HELD_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD_BYTES.set(HELD_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// It plays both of its threads in turn, so that the counts of the calling one have everything.
struct InTurn;

impl Threads for InTurn {
    fn count(&self) -> usize {
        2
    }

    fn run(&self, work: &(dyn Fn(usize) + Sync)) {
        (0..2).rev().for_each(work);
    }
}

#[test]
fn a_workspace_holds_all_memory_and_a_second_call_allocates_none() {
    const SIDE: usize = 256;
    let types = [DType::I8, DType::Bf16, DType::Ggml(Ggml::Q4_K)];
    let bytes = vec![0x30; 2 * SIDE * SIDE];
    let x = vec![1.0; 100 * SIDE];
    let mut y = vec![0.0; 100 * SIDE];
    let choices = Vec::from_iter((0..100).map(|token| token % 4));
    let mut all_calls = |workspace: &mut Workspace| {
        let mut engine = Engine::new().threads(&InTurn).workspace(workspace);
        for (dtype, batch) in types.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, 100)]) {
            let weights =
                Weights::new(dtype, &bytes[..dtype.size_of(SIDE * SIDE)], [SIDE, SIDE]).unwrap();
            let product = Product::new(weights).precision(Precision::Int8);
            let (x, y) = (&x[..batch * SIDE], &mut y[..batch * SIDE]);
            let gated = product
                .to(RowsMut::new(y, SIDE).unwrap())
                .gated_by(product.activation(Activation::Silu));
            engine.multiply(Rows::new(x, SIDE).unwrap(), &mut [gated]).unwrap();

            let filters = product.to(RowsMut::new(y, batch).unwrap());
            engine
                .convolve(Rows::new(x, batch).unwrap(), &Convolution::new([batch], [1]), filters)
                .unwrap();

            let experts = Product::new(weights.experts(4).unwrap());
            let output = experts.to(RowsMut::new(&mut y[..batch * SIDE / 4], SIDE / 4).unwrap());
            let routing = Routing::new(&choices[..batch], 1).unwrap();
            engine.multiply_routed(Rows::new(x, SIDE).unwrap(), routing, output).unwrap();
        }
        let heads = |tokens: usize, count| {
            Heads::side_by_side(Rows::new(&x[..tokens * count * 16], count * 16).unwrap(), 16)
                .unwrap()
        };
        for (queries, tokens) in [(1, 1600), (100, 100)] {
            let source = KeysAndValues::new(heads(tokens, 1), heads(tokens, 1)).unwrap();
            let mask = Rows::new(&x[..queries * tokens], tokens).unwrap();
            let attention = Attention::causal().mask(mask).precision(Precision::Int8);
            let out = RowsMut::new(&mut y[..queries * 64], 64).unwrap();
            engine.attend(&mut [attention.job(heads(queries, 4), source, out).unwrap()]);
        }
    };
    let before = HELD_BYTES.get();
    let mut workspace = Workspace::default();
    all_calls(&mut workspace);
    assert!(HELD_BYTES.get() > before + 100_000);
    let allocations = ALLOCATIONS.get();
    all_calls(&mut workspace);
    assert_eq!(ALLOCATIONS.get(), allocations);
    drop(workspace);
    assert_eq!(HELD_BYTES.get(), before);
}
