//! Memory that is kept between calls: by each thread, or by the caller's workspace.

use std::any::Any;
use std::cell::RefCell;

use crate::Error;
use crate::slices::CACHE_LINE;

/// Buffers of any types. What is lent out is not in here, because a thread that waits for another may
/// start other work meanwhile.
#[derive(Default)]
pub(crate) struct Spare(Vec<Box<dyn Any + Send>>);

thread_local! {
    static SPARE: RefCell<Spare> = const { RefCell::new(Spare(Vec::new())) };
}

impl Spare {
    /// Runs `work` with these buffers in place of the thread's own, which it leaves as they are.
    pub(crate) fn lend<R>(&mut self, work: impl FnOnce() -> R) -> R {
        /// It swaps them back also when `work` panics.
        struct Loan<'a>(&'a mut Spare);
        impl Loan<'_> {
            fn swap(&mut self) {
                // This fails only while the thread exits, and then it keeps nothing anyway.
                let _ = SPARE.try_with(|own| std::mem::swap(self.0, &mut own.borrow_mut()));
            }
        }
        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                self.swap();
            }
        }
        let mut loan = Loan(self);
        loan.swap();
        work()
    }
}

/// Lends a `T` as it was last left, or a new one.
pub(crate) fn with_spare<T: Any + Default + Send, R>(work: impl FnOnce(&mut T) -> R) -> R {
    let take = |spare: &RefCell<Spare>| {
        let Spare(items) = &mut *spare.borrow_mut();
        let index = items.iter().rposition(|item| item.is::<T>())?;
        items.remove(index).downcast().ok()
    };
    let mut item: Box<T> = SPARE.try_with(take).ok().flatten().unwrap_or_default();
    let result = work(&mut item);
    // This fails only while the thread exits, and then the memory is not needed again.
    let _ = SPARE.try_with(|spare| spare.borrow_mut().0.push(item));
    result
}

/// Lends `len` values that start on a cache line and hold whatever was left in them.
pub(crate) fn with_scratch<R>(len: usize, work: impl FnOnce(&mut [f32]) -> R) -> R {
    with_spare(|words: &mut Words| work(words.resize(len)))
}

/// For memory whose size a caller chooses: too much is an error, and does not abort.
pub(crate) fn try_zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>, Error> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(count)
        .map_err(|error| packmat_tensor::Error::from(std::io::Error::from(error)))?;
    values.resize(count, T::default());
    Ok(values)
}

/// The first `len` items, after adding any that are missing. Further ones keep their memory.
pub(crate) fn first_items<T: Default>(items: &mut Vec<T>, len: usize) -> &mut [T] {
    items.resize_with(len.max(items.len()), T::default);
    &mut items[..len]
}

/// 32-bit words that start on a cache line. They hold f32, or the bits of packed integers.
#[derive(Default)]
pub(crate) struct Words {
    memory: Vec<f32>,
    start: usize,
    len: usize,
}

impl Words {
    /// Makes them `len`, with any contents.
    pub(crate) fn resize(&mut self, len: usize) -> &mut [f32] {
        let with_margin = len + CACHE_LINE / size_of::<f32>();
        if self.memory.len() < with_margin {
            self.memory = vec![0.0; with_margin];
            self.start = self.memory.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        }
        self.len = len;
        &mut self.memory[self.start..][..len]
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> &[f32] {
        &self.memory[self.start..][..self.len]
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self) -> &mut [f32] {
        &mut self.memory[self.start..][..self.len]
    }
}

impl Clone for Words {
    /// The copy finds a cache line of its own to start on.
    fn clone(&self) -> Self {
        let mut copy = Self::default();
        copy.resize(self.len).copy_from_slice(self.get());
        copy
    }
}
