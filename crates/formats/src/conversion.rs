//! A model on its way into a file, with what to tell the user.

use packmat_tensor::{PackOptions, Store};

/// A model that is ready for [`pack`](packmat_tensor::pack).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversion {
    /// The tensors as they are to be stored, with their config.
    pub store: Store,
    /// The options to pack it with. The config depends on them.
    pub options: PackOptions,
    /// What the user should know: what was left out, copied or requantized, and what the program
    /// that loads it will need.
    pub notes: Vec<String>,
}

/// Names for a note. It shows so many that only a stray collection of files is cut short.
#[cfg(any(feature = "safetensors", feature = "gguf"))]
pub(crate) fn listed(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 100;
    let shown: Vec<&str> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
