//! What a command needs from the program that runs it.

use packmat_tensor::{Progress, Store};

/// The way to the user, through a terminal or through Python.
pub trait Host: Sync {
    /// Tells them something beside the result.
    fn note(&self, text: &str);

    /// Shows the progress of work on so many values, and stops it if they ask for that.
    fn watch(&self, values: u64) -> Box<dyn Progress + '_>;

    /// Passes each of `notes` on.
    fn note_all(&self, notes: &[String]) {
        notes.iter().for_each(|text| self.note(text));
    }

    /// Passes on the notes that come with a model.
    fn pass_on(&self, store: Store) -> Store {
        self.note_all(store.notes());
        store
    }
}
