//! Tables, as the docs have them.

use std::borrow::Borrow;

/// The titles and the rule below them.
pub(crate) fn header(titles: &[impl Borrow<str>]) -> String {
    row(titles) + &row(&vec!["---"; titles.len()])
}

pub(crate) fn row(cells: &[impl Borrow<str>]) -> String {
    format!("| {} |\n", cells.join(" | "))
}
