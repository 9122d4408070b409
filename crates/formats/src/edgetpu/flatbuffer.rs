//! As much of FlatBuffers as a model needs, with every access checked.

use std::cell::Cell;

use bytemuck::Pod;

use super::{damaged, number, part};
use crate::Error;

/// Tables can share their parts, so a small file could otherwise describe endless layers.
pub(super) struct Budget(Cell<usize>);

impl Budget {
    pub(super) fn for_file(file: &[u8]) -> Self {
        Self(Cell::new(file.len().saturating_add(64 << 20)))
    }

    pub(super) fn spend(&self, bytes: usize) -> Result<(), Error> {
        self.0.set(
            self.0
                .get()
                .checked_sub(bytes)
                .ok_or_else(|| damaged("it describes far more layers than it holds"))?,
        );
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    buffer: &'a [u8],
    at: usize,
    pub(super) budget: &'a Budget,
}

impl<'a> Table<'a> {
    pub(super) fn root(buffer: &'a [u8], budget: &'a Budget) -> Result<Self, Error> {
        Ok(Self { buffer, at: number::<u32>(buffer, 0)? as usize, budget })
    }

    fn field(&self, slot: usize) -> Result<Option<usize>, Error> {
        let vtable = (self.at as i64 - i64::from(number::<i32>(self.buffer, self.at)?))
            .try_into()
            .unwrap_or(usize::MAX);
        if 4 + 2 * slot + 2 > number::<u16>(self.buffer, vtable)?.into() {
            return Ok(None);
        }
        let offset = number::<u16>(self.buffer, vtable + 4 + 2 * slot)?;
        Ok((offset != 0).then_some(self.at + usize::from(offset)))
    }

    fn follow(&self, at: usize) -> Result<usize, Error> {
        Ok(at.saturating_add(number::<u32>(self.buffer, at)? as usize))
    }

    /// The position and the bytes of the items of the vector that `pointer` refers to.
    fn items(&self, pointer: Option<usize>, size: usize) -> Result<(usize, &'a [u8]), Error> {
        let Some(pointer) = pointer else { return Ok((0, &[])) };
        let at = self.follow(pointer)?;
        let len = (number::<u32>(self.buffer, at)? as usize).saturating_mul(size);
        Ok((at + 4, part(self.buffer, at + 4, len)?))
    }

    fn pointers(&self, slot: usize) -> Result<impl Iterator<Item = usize>, Error> {
        let (start, bytes) = self.items(self.field(slot)?, 4)?;
        self.budget.spend(bytes.len().saturating_mul(16))?;
        Ok((start..start + bytes.len()).step_by(4))
    }

    pub(super) fn scalar<T: Pod>(&self, slot: usize, default: T) -> Result<T, Error> {
        self.field(slot)?.map_or(Ok(default), |at| number(self.buffer, at))
    }

    pub(super) fn table(&self, slot: usize) -> Result<Option<Self>, Error> {
        self.field(slot)?.map(|at| Ok(Self { at: self.follow(at)?, ..*self })).transpose()
    }

    /// A string or a vector of bytes. Like all vectors, it is empty if absent.
    pub(super) fn bytes(&self, slot: usize) -> Result<&'a [u8], Error> {
        Ok(self.items(self.field(slot)?, 1)?.1)
    }

    pub(super) fn vector<T: Pod>(&self, slot: usize) -> Result<Vec<T>, Error> {
        let (_, bytes) = self.items(self.field(slot)?, size_of::<T>())?;
        self.budget.spend(bytes.len())?;
        Ok(bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
    }

    pub(super) fn tables(&self, slot: usize) -> Result<Vec<Self>, Error> {
        self.pointers(slot)?.map(|at| Ok(Self { at: self.follow(at)?, ..*self })).collect()
    }

    pub(super) fn strings(&self, slot: usize) -> Result<Vec<&'a [u8]>, Error> {
        self.pointers(slot)?.map(|at| Ok(self.items(Some(at), 1)?.1)).collect()
    }
}
