//! Multiplying, on the caller's threads or on packmat's.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};

use packmat_kernels::tensor::{bf16, f16};
use packmat_kernels::{Float, Routing, Workspace};

use crate::arguments::{Accesses, array, array_mut, free, given, hand_out};
use crate::operands::{Inputs, PACKMAT_BF16, PACKMAT_F16, PACKMAT_F32, Product, unknown};
use crate::status::{Failure, Status, invalid, report};

/// One thread's part of a product.
pub type Work = unsafe extern "C" fn(argument: *mut c_void, thread: usize);

/// Threads that the caller lends. They need not start together. Work of a few microseconds is shared too,
/// which suits threads that spin while they wait.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Threads {
    /// How many there are, the calling one included if it takes part.
    pub count: usize,
    /// Calls `work(argument, thread)` on each of them with its number, which is below `count`, and returns
    /// when all have returned. If `count` is 1, it may be null, and all work stays on the calling thread.
    pub run: Option<unsafe extern "C" fn(context: *mut c_void, work: Work, argument: *mut c_void)>,
    /// What `run` gets first. It may be null.
    pub context: *mut c_void,
}

/// The threads and the memory that products and attention use.
pub struct Engine {
    threads: Option<Lent>,
    workspace: Workspace,
    accesses: Accesses,
}

/// Threads for whose `run` the engine's maker vouches. One thread needs none, since it is the caller.
struct Lent(Threads);

struct Region<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    has_panicked: AtomicBool,
}

impl packmat_kernels::Threads for Lent {
    fn count(&self) -> usize {
        self.0.count
    }

    fn run(&self, work: &(dyn Fn(usize) + Sync)) {
        unsafe extern "C" fn enter(region: *mut c_void, thread: usize) {
            // SAFETY: it is the `Region` below, which is `Sync` and outlives the call of `run`.
            let region = unsafe { &*region.cast::<Region<'_>>() };
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| (region.work)(thread)));
            region.has_panicked.fetch_or(outcome.is_err(), Ordering::Relaxed);
        }

        let region = Region { work, has_panicked: false.into() };
        let run = self.0.run.expect("the engine shares work only among several threads");
        // SAFETY: the engine's maker vouches that it behaves as its comment says.
        unsafe { run(self.0.context, enter, (&raw const region).cast_mut().cast()) };
        assert!(!region.has_panicked.into_inner(), "a task panicked");
    }
}

/// Makes an engine on `threads`, which it copies. If that is null, large products run on a pool of packmat's,
/// which has a thread for each core unless the variable RAYON_NUM_THREADS gives another number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_engine_new(
    threads: *const Threads,
    engine: *mut *mut Engine,
) -> Status {
    let new = || {
        // SAFETY: the caller vouches for the pointer.
        let threads =
            (!threads.is_null()).then(|| unsafe { given("threads", threads) }).transpose()?;
        if threads
            .is_some_and(|threads| threads.count == 0 || threads.count > 1 && threads.run.is_none())
        {
            return Err(invalid(
                "threads need a count of at least 1, and more than one need a run",
            ));
        }
        let threads = threads.copied().map(Lent);
        Ok(Engine { threads, workspace: Workspace::default(), accesses: Accesses::default() })
    };
    // SAFETY: the caller vouches for the pointer.
    report(|| unsafe { hand_out("engine", engine, new) })
}

/// Frees an engine, which may be null, and its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_engine_free(engine: *mut Engine) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(engine) }
}

/// Computes `count` products of the same inputs, such as those for the queries, the keys and the values.
/// That is faster than a call for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_multiply(
    engine: *mut Engine,
    inputs: *const Inputs,
    products: *const Product,
    count: usize,
) -> Status {
    // SAFETY: the caller vouches for the pointers.
    report(|| unsafe { multiply(engine, inputs, array("products", products, count)?, None) })
}

/// Multiplies each token with the experts that it chose from a stack. `choices` holds `tokens * per_token`
/// numbers of experts, and the results have a row for each of those. The inputs have a row for each token, or
/// else for each choice. Weighting a token's rows and adding them up is left to the caller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_multiply_routed(
    engine: *mut Engine,
    inputs: *const Inputs,
    choices: *const u32,
    tokens: usize,
    per_token: usize,
    product: *const Product,
) -> Status {
    // SAFETY: the caller vouches for the pointers.
    report(|| unsafe {
        let choices = array("choices", choices, tokens.saturating_mul(per_token))?;
        multiply(engine, inputs, array("product", product, 1)?, Some((choices, per_token)))
    })
}

/// The experts that the tokens chose, and how many each did.
type Choices<'a> = (&'a [u32], usize);

/// # Safety
///
/// The pointers, and those in the structs, must be null or as the header says.
unsafe fn multiply(
    engine: *mut Engine,
    inputs: *const Inputs,
    products: &[Product],
    choices: Option<Choices<'_>>,
) -> Result<(), Failure> {
    // SAFETY: the caller vouches for them.
    unsafe {
        let (engine, inputs) = (&mut array_mut("engine", engine, 1)?[0], given("inputs", inputs)?);
        match inputs.float_type {
            PACKMAT_F32 => engine.multiply::<f32>(inputs, products, choices),
            PACKMAT_F16 => engine.multiply::<f16>(inputs, products, choices),
            PACKMAT_BF16 => engine.multiply::<bf16>(inputs, products, choices),
            other => Err(unknown("type of floats", other)),
        }
    }
}

impl Engine {
    /// What a new call works with.
    pub(crate) fn begin(&mut self) -> (packmat_kernels::Engine<'_>, &mut Accesses) {
        let Self { threads, workspace, accesses } = self;
        accesses.clear();
        let mut engine = packmat_kernels::Engine::new().workspace(workspace);
        if let Some(threads) = threads {
            engine = engine.threads(threads);
        }
        (engine, accesses)
    }

    /// # Safety
    ///
    /// That of [`multiply`], for inputs of this type.
    unsafe fn multiply<T: Float>(
        &mut self,
        inputs: &Inputs,
        products: &[Product],
        choices: Option<Choices<'_>>,
    ) -> Result<(), Failure> {
        let (mut engine, accesses) = self.begin();
        accesses.read("the choices", choices.unwrap_or_default().0)?;
        // SAFETY: the caller vouches for the memory, and all that is read is noted before any is written.
        let (x, mut outputs) = unsafe {
            let x = inputs.view::<T>("the input", accesses)?;
            let factors = products.iter().map(|product| product.factors(accesses));
            let factors = factors.collect::<Result<Vec<_>, _>>()?;
            let outputs = products
                .iter()
                .zip(factors)
                .map(|(product, factors)| product.output(factors, accesses));
            (x, outputs.collect::<Result<Vec<_>, _>>()?)
        };
        Ok(match choices {
            None => engine.multiply(x, &mut outputs),
            Some((choices, per_token)) => {
                engine.multiply_routed(x, Routing::new(choices, per_token)?, outputs.remove(0))
            }
        }?)
    }
}
