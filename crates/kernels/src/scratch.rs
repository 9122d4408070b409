//! Memory that each thread keeps between calls.

use std::any::Any;
use std::cell::RefCell;

use crate::Error;
use crate::slices::CACHE_LINE;

thread_local! {
    /// What is lent out is not in here, because a thread that waits for another may start other
    /// work meanwhile.
    static SPARE: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// Lends a `T` as this thread last left it, or a new one.
pub(crate) fn with_spare<T: Any + Default, R>(work: impl FnOnce(&mut T) -> R) -> R {
    let take = |spare: &RefCell<Vec<Box<dyn Any>>>| {
        let mut spare = spare.borrow_mut();
        let index = spare.iter().rposition(|item| item.is::<T>())?;
        spare.remove(index).downcast().ok()
    };
    let mut item: Box<T> = SPARE.try_with(take).ok().flatten().unwrap_or_default();
    let result = work(&mut item);
    // This fails only while the thread exits, and then the memory is not needed again.
    let _ = SPARE.try_with(|spare| spare.borrow_mut().push(item));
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
