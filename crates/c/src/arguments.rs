//! Turning C's pointers into references, with an error that names the argument.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::path::Path;
use std::slice;

use crate::status::{Failure, invalid};

/// The addresses of `len` items. An empty array may be null.
pub(crate) fn addresses<T>(
    name: &str,
    start: *const T,
    len: usize,
) -> Result<Range<usize>, Failure> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    match bytes.and_then(|bytes| start.addr().checked_add(bytes)) {
        _ if len == 0 => Ok(0..0),
        _ if start.is_null() => Err(invalid(format!("{name} is null"))),
        _ if !start.is_aligned() => {
            Err(invalid(format!("{name} is not aligned to {} bytes", align_of::<T>())))
        }
        Some(end) => Ok(start.addr()..end),
        None => Err(invalid(format!("{name} is too large for any memory"))),
    }
}

/// # Safety
///
/// Unless it is null, `start` must point to `len` items that nothing changes for `'a`.
pub(crate) unsafe fn array<'a, T>(
    name: &str,
    start: *const T,
    len: usize,
) -> Result<&'a [T], Failure> {
    addresses(name, start, len)?;
    // SAFETY: the pointer and the size are checked, and the caller vouches for the memory.
    Ok(if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, len) } })
}

/// # Safety
///
/// Unless it is null, `start` must point to `len` items that nothing else uses for `'a`.
pub(crate) unsafe fn array_mut<'a, T>(
    name: &str,
    start: *mut T,
    len: usize,
) -> Result<&'a mut [T], Failure> {
    addresses(name, start, len)?;
    // SAFETY: the pointer and the size are checked, and the caller vouches for the memory.
    Ok(if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(start, len) } })
}

/// # Safety
///
/// That of [`array`], for one item.
pub(crate) unsafe fn given<'a, T>(name: &str, item: *const T) -> Result<&'a T, Failure> {
    // SAFETY: the caller vouches for it.
    Ok(&unsafe { array(name, item, 1) }?[0])
}

/// The place for a result.
///
/// # Safety
///
/// That of [`array_mut`], for one item.
pub(crate) unsafe fn place<'a, T>(
    name: &str,
    item: *mut T,
) -> Result<&'a mut MaybeUninit<T>, Failure> {
    // SAFETY: the caller vouches for it.
    Ok(&mut unsafe { array_mut(name, item.cast(), 1) }?[0])
}

/// Makes a handle, which [`free`] takes back, once the place for it has been checked.
///
/// # Safety
///
/// That of [`place`].
pub(crate) unsafe fn hand_out<T>(
    name: &str,
    handle: *mut *mut T,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    // SAFETY: the caller vouches for it.
    unsafe { place(name, handle) }?.write(Box::into_raw(Box::new(make()?)));
    Ok(())
}

/// # Safety
///
/// Unless it is null, `handle` must come from [`hand_out`], and never be used again.
pub(crate) unsafe fn free<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the caller vouches for it.
        drop(unsafe { Box::from_raw(handle) });
    }
}

/// # Safety
///
/// Unless it is null, `start` must point to a string that nothing changes for `'a`.
unsafe fn string<'a>(name: &str, start: *const c_char) -> Result<&'a CStr, Failure> {
    addresses(name, start, 1)?;
    // SAFETY: it is not null, and the caller vouches for the rest.
    Ok(unsafe { CStr::from_ptr(start) })
}

/// # Safety
///
/// That of [`string`].
pub(crate) unsafe fn text<'a>(name: &str, start: *const c_char) -> Result<&'a str, Failure> {
    // SAFETY: the caller vouches for it.
    unsafe { string(name, start) }?.to_str().map_err(|_| invalid(format!("{name} is not UTF-8")))
}

/// # Safety
///
/// That of [`string`].
pub(crate) unsafe fn path<'a>(name: &str, start: *const c_char) -> Result<&'a Path, Failure> {
    #[cfg(unix)]
    let path: &std::ffi::OsStr =
        // SAFETY: the caller vouches for it.
        std::os::unix::ffi::OsStrExt::from_bytes(unsafe { string(name, start) }?.to_bytes());
    #[cfg(not(unix))]
    // SAFETY: the caller vouches for it.
    let path = unsafe { text(name, start) }?;
    Ok(Path::new(path))
}

/// The memory that one call reads and writes. Rust may not borrow what it writes in any other way.
#[derive(Default)]
pub(crate) struct Accesses(Vec<Access>);

struct Access {
    name: &'static str,
    addresses: Range<usize>,
    is_write: bool,
}

impl Accesses {
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    pub(crate) fn read<T>(&mut self, name: &'static str, items: &[T]) -> Result<(), Failure> {
        let addresses = addresses(name, items.as_ptr(), items.len())?;
        self.add(Access { name, addresses, is_write: false })
    }

    /// # Safety
    ///
    /// That of [`array_mut`], except that the memory may be among the earlier accesses.
    pub(crate) unsafe fn write<'a, T>(
        &mut self,
        name: &'static str,
        start: *mut T,
        len: usize,
    ) -> Result<&'a mut [T], Failure> {
        self.add(Access { name, addresses: addresses(name, start, len)?, is_write: true })?;
        // SAFETY: it overlaps no earlier access, and the caller vouches for the rest.
        unsafe { array_mut(name, start, len) }
    }

    fn add(&mut self, new: Access) -> Result<(), Failure> {
        let conflicts = |old: &&Access| {
            let overlap =
                old.addresses.start < new.addresses.end && new.addresses.start < old.addresses.end;
            overlap && (old.is_write || new.is_write)
        };
        if let Some(old) = self.0.iter().find(conflicts) {
            return Err(invalid(format!("{} overlaps {}", new.name, old.name)));
        }
        self.0.push(new);
        Ok(())
    }
}
