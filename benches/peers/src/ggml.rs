//! The types and products of ggml and of ik_llama.cpp, through `shim/products.cpp`.

use std::ffi::{CString, c_char, c_void};
use std::fmt;

use crate::contenders::Round;
use crate::shim::{Fork, Shim};

type HasType = unsafe extern "C" fn(kind: *const c_char) -> bool;
type BlockLength = unsafe extern "C" fn(kind: *const c_char) -> usize;
type RowBytes = unsafe extern "C" fn(kind: *const c_char, cols: usize) -> usize;
type RoundTrip = unsafe extern "C" fn(
    kind: *const c_char,
    values: *mut f32,
    rows: usize,
    cols: usize,
    importance: *const f32,
);
type Encode = unsafe extern "C" fn(
    kind: *const c_char,
    values: *mut f32,
    rows: usize,
    cols: usize,
    encoded: *mut u8,
);
type NewWeights = unsafe extern "C" fn(
    kind: *const c_char,
    repack: bool,
    values: *mut f32,
    rows: usize,
    cols: usize,
    copies: usize,
) -> *mut c_void;
type NewGraph = unsafe extern "C" fn(
    weights: *mut c_void,
    x: *const f32,
    batch: usize,
    products: usize,
    distinct: usize,
    threads: i32,
) -> *mut c_void;
type NewStack = unsafe extern "C" fn(
    kind: *const c_char,
    repack: bool,
    encoded: *const u8,
    experts: usize,
    rows: usize,
    cols: usize,
) -> *mut c_void;
type NewMixture = unsafe extern "C" fn(
    stacks: &[*mut c_void; 3],
    x: *const f32,
    choices: *const u32,
    rounds: usize,
    tokens: usize,
    per_token: usize,
    threads: i32,
) -> *mut c_void;
type WithHandle = unsafe extern "C" fn(*mut c_void);
type Finish = unsafe extern "C" fn(graph: *mut c_void, y: *mut f32);

/// One library's type of weights.
#[derive(Clone, Copy)]
pub struct Kind {
    pub fork: Fork,
    pub name: &'static str,
}

impl Kind {
    fn c_name(self) -> CString {
        CString::new(self.name).unwrap()
    }

    pub fn exists(self) -> bool {
        let name = self.c_name();
        // SAFETY: the name ends in NUL.
        unsafe { self.fork.load().function::<HasType>("shim_has_type")(name.as_ptr()) }
    }

    /// The length of a row must be a multiple of this.
    pub fn block_length(self) -> usize {
        let name = self.c_name();
        // SAFETY: the name ends in NUL.
        unsafe { self.fork.load().function::<BlockLength>("shim_block_length")(name.as_ptr()) }
    }

    pub fn row_bytes(self, cols: usize) -> usize {
        let name = self.c_name();
        // SAFETY: the name ends in NUL.
        unsafe { self.fork.load().function::<RowBytes>("shim_row_bytes")(name.as_ptr(), cols) }
    }

    pub fn bits_per_weight(self, cols: usize) -> f64 {
        8.0 * self.row_bytes(cols) as f64 / cols as f64
    }

    /// The bytes of some rows.
    pub fn encode(self, values: &[f32], cols: usize) -> Vec<u8> {
        assert!(values.len().is_multiple_of(cols) && cols.is_multiple_of(self.block_length()));
        let name = self.c_name();
        let rows = values.len() / cols;
        let mut values = values.to_vec();
        let mut encoded = vec![0; rows * self.row_bytes(cols)];
        // SAFETY: the sizes were just checked.
        unsafe {
            self.fork.load().function::<Encode>("shim_encode")(
                name.as_ptr(),
                values.as_mut_ptr(),
                rows,
                cols,
                encoded.as_mut_ptr(),
            );
        }
        encoded
    }

    /// Replaces `values` with what they decode to. `importance` has a value for each column.
    pub fn round_trip(self, values: &mut [f32], importance: &[f32]) {
        let name = self.c_name();
        let cols = importance.len();
        assert!(values.len().is_multiple_of(cols) && cols.is_multiple_of(self.block_length()));
        // SAFETY: the sizes were just checked.
        unsafe {
            self.fork.load().function::<RoundTrip>("shim_round_trip")(
                name.as_ptr(),
                values.as_mut_ptr(),
                values.len() / cols,
                cols,
                importance.as_ptr(),
            )
        }
    }
}

/// A type as it lies in memory.
#[derive(Clone, Copy)]
pub struct Layout {
    pub kind: Kind,
    /// llama.cpp interleaves the rows of some types when it loads them.
    repacked: bool,
}

impl Layout {
    pub fn stored(fork: Fork, name: &'static str) -> Self {
        Self { kind: Kind { fork, name }, repacked: false }
    }

    pub fn repacked(name: &'static str) -> Self {
        Self { repacked: true, ..Self::stored(Fork::Llama, name) }
    }

    /// All the ways in which the two libraries can hold a file's type.
    pub fn all_of(name: &'static str) -> impl Iterator<Item = Self> {
        // These are what ik_llama.cpp turns the type into as it loads a model, if it is asked to. For IQ1,
        // such names are those of other formats.
        let suffixes = ["_r4", "_r8"].into_iter().filter(|_| !name.starts_with("iq1"));
        let interleaved = suffixes.map(move |suffix| &*format!("{name}{suffix}").leak());
        let of_ik = interleaved.chain([name]).map(|name| Self::stored(Fork::Ik, name));
        let of_llama = [Self::stored(Fork::Llama, name), Self::repacked(name)];
        of_llama.into_iter().chain(of_ik).filter(|layout| layout.kind.exists())
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.kind.name, if self.repacked { " repacked" } else { "" })
    }
}

/// Copies of one matrix, or a stack of experts.
pub struct Weights {
    shim: Shim,
    handle: *mut c_void,
    shape: [usize; 2],
    copies: usize,
}

impl Weights {
    /// At least `bytes` of copies, if the layout can hold the shape. `values` are replaced with
    /// what they decode to.
    pub fn new(
        layout: Layout,
        shape @ [rows, cols]: [usize; 2],
        values: &mut [f32],
        bytes: usize,
    ) -> Option<Self> {
        assert_eq!(values.len(), rows * cols);
        if !cols.is_multiple_of(layout.kind.block_length()) {
            return None;
        }
        let shim = layout.kind.fork.load();
        let name = layout.kind.c_name();
        let copies = bytes.div_ceil(rows * layout.kind.row_bytes(cols));
        // SAFETY: the sizes were just checked.
        let handle = unsafe {
            shim.function::<NewWeights>("shim_weights")(
                name.as_ptr(),
                layout.repacked,
                values.as_mut_ptr(),
                rows,
                cols,
                copies,
            )
        };
        (!handle.is_null()).then(|| Self { shim, handle, shape, copies })
    }

    /// There is none if the layout cannot hold the shape.
    pub fn stack(
        layout: Layout,
        [experts, rows, cols]: [usize; 3],
        encoded: &[u8],
    ) -> Option<Self> {
        assert_eq!(encoded.len(), experts * rows * layout.kind.row_bytes(cols));
        let shim = layout.kind.fork.load();
        let name = layout.kind.c_name();
        // SAFETY: the size was just checked.
        let handle = unsafe {
            let new = shim.function::<NewStack>("shim_stack");
            new(name.as_ptr(), layout.repacked, encoded.as_ptr(), experts, rows, cols)
        };
        (!handle.is_null()).then(|| Self { shim, handle, shape: [rows, cols], copies: experts })
    }

    pub fn copies(&self) -> usize {
        self.copies
    }

    pub fn graph(&self, round: Round<'_>) -> Graph<'_> {
        assert!(round.x.len() == round.batch * self.shape[1] && round.distinct <= self.copies);
        // SAFETY: the sizes were just checked, and the graph borrows the weights.
        let handle = unsafe {
            self.shim.function::<NewGraph>("shim_graph")(
                self.handle,
                round.x.as_ptr(),
                round.batch,
                round.products,
                round.distinct,
                rayon::current_num_threads() as i32,
            )
        };
        Graph::new(self, handle, round.batch)
    }
}

impl Drop for Weights {
    fn drop(&mut self) {
        // SAFETY: the pointer came from the shim, and nothing else frees it.
        unsafe { self.shim.function::<WithHandle>("shim_free_weights")(self.handle) }
    }
}

/// A round of products, ready to run.
pub struct Graph<'a> {
    weights: &'a Weights,
    handle: *mut c_void,
    run: WithHandle,
    batch: usize,
}

impl<'a> Graph<'a> {
    /// `weights` are those of its last product.
    fn new(weights: &'a Weights, handle: *mut c_void, batch: usize) -> Self {
        // SAFETY: that is its type.
        let run = *unsafe { weights.shim.function::<WithHandle>("shim_run") };
        Self { weights, handle, run, batch }
    }

    /// A gated network of experts. `choices` is `[rounds, tokens, per_token]`.
    pub fn of_mixture(
        stacks @ [gate, up, down]: &'a [Weights; 3],
        x: &[f32],
        choices: &[u32],
        per_token: usize,
    ) -> Self {
        let [hidden, width] = gate.shape;
        let tokens = x.len() / width;
        assert!(up.shape == gate.shape && down.shape == [width, hidden]);
        assert!(stacks.iter().all(|stack| choices.iter().all(|&id| (id as usize) < stack.copies)));
        // SAFETY: the shapes and the choices were just checked, and the graph borrows the weights.
        let handle = unsafe {
            down.shim.function::<NewMixture>("shim_mixture")(
                &stacks.each_ref().map(|stack| stack.handle),
                x.as_ptr(),
                choices.as_ptr(),
                choices.len() / (tokens * per_token),
                tokens,
                per_token,
                rayon::current_num_threads() as i32,
            )
        };
        Self::new(down, handle, tokens * per_token)
    }

    pub fn run(&self) {
        // SAFETY: only `finish` frees the graph, and that consumes it.
        unsafe { (self.run)(self.handle) }
    }

    /// Frees the graph, and leaves its last product in `y`.
    pub fn finish(self, y: &mut [f32]) {
        assert_eq!(y.len(), self.batch * self.weights.shape[0]);
        // SAFETY: the size was just checked.
        unsafe { self.weights.shim.function::<Finish>("shim_finish")(self.handle, y.as_mut_ptr()) }
    }
}
