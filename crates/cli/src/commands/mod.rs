//! One module per command: its arguments, and what it prints.

pub(crate) mod apply;
pub(crate) mod average;
pub(crate) mod bench;
pub(crate) mod diff;
pub(crate) mod inspect;
pub(crate) mod pack;
pub(crate) mod relayout;
mod summary;
pub(crate) mod targets;
pub(crate) mod unpack;
pub(crate) mod verify;
