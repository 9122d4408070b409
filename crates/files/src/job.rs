//! The stages that every request goes through.

use packmat_tensor::{Error, Progress};

use crate::output::Output;

type Work<R> = Box<dyn FnOnce(&dyn Progress) -> Result<Staged<R>, Error> + Send>;

/// A request whose inputs are open, and whose work will give a report `R`.
#[must_use = "nothing happens until it is run"]
pub struct Job<R> {
    /// What the user should know so far. It may be a reason not to start long work.
    pub notes: Vec<String>,
    values: u64,
    work: Work<R>,
}

impl<R> Job<R> {
    pub(crate) fn new(
        notes: Vec<String>,
        values: u64,
        work: impl FnOnce(&dyn Progress) -> Result<Staged<R>, Error> + Send + 'static,
    ) -> Self {
        Self { notes, values, work: Box::new(work) }
    }

    /// The number of values to be processed, which is the total for a [`Progress`].
    pub fn value_count(&self) -> u64 {
        self.values
    }

    /// Does the work, and closes the inputs.
    ///
    /// # Errors
    ///
    /// It fails if an input is damaged, if the output cannot be written or cannot hold a tensor, and if
    /// `progress` stops it. No file is then changed or left behind.
    pub fn run(self, progress: &dyn Progress) -> Result<Staged<R>, Error> {
        let mut staged = (self.work)(progress)?;
        staged.notes.splice(0..0, self.notes);
        Ok(staged)
    }

    /// Runs it unwatched, and commits the result.
    ///
    /// # Errors
    ///
    /// It fails if either of those does.
    pub fn finish(self) -> Result<Finished<R>, Error> {
        self.run(&())?.commit()
    }
}

/// Work that is done, but whose output is not in place. Dropping it deletes the temporary output.
#[must_use = "the output is removed unless it is committed"]
pub struct Staged<R> {
    /// What has been done.
    pub report: R,
    /// What the user should know so far.
    pub notes: Vec<String>,
    pub(crate) output: Option<Output>,
}

impl<R> Staged<R> {
    pub(crate) fn without_output(report: R) -> Self {
        Self { report, notes: Vec::new(), output: None }
    }

    /// Puts the output in place.
    ///
    /// # Errors
    ///
    /// It fails if a file cannot be renamed.
    pub fn commit(self) -> Result<Finished<R>, Error> {
        let Self { report, mut notes, output } = self;
        if let Some(output) = output {
            notes.extend(output.commit()?);
        }
        Ok(Finished { report, notes })
    }
}

/// Work whose output is in place.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finished<R> {
    /// What has been done.
    pub report: R,
    /// What the user should know.
    pub notes: Vec<String>,
}
