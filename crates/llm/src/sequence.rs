//! One text on its way through a model.

use std::fmt;

use crate::attention::Caches;
use crate::layer::Workspace;
use crate::model::Wanted;
use crate::{CacheType, Model, Result};

/// The tokens that a model has read of one text, as their keys and values.
///
/// ```
/// use packmat_llm::{CacheType, Model, Precision, Sampler, Sequence};
///
/// let model = Model::open("tests/data/tiny_gemma3_bf16.sbs", Precision::Exact)?;
/// let mut sequence = Sequence::new(&model, CacheType::F16)?;
/// let mut sampler = Sampler::new(0.8, 0);
/// let mut logits = sequence.read(&[2, 17, 5])?;
/// for _ in 0..4 {
///     logits = sequence.read(&[sampler.sample(&mut logits)])?;
/// }
/// assert_eq!(logits.len(), model.vocabulary());
/// # Ok::<(), packmat_llm::Error>(())
/// ```
pub struct Sequence<'a> {
    model: &'a Model,
    caches: Caches,
    work: Workspace,
}

impl<'a> Sequence<'a> {
    /// An empty one.
    ///
    /// # Errors
    ///
    /// It fails if the model's heads are larger than a cache can hold.
    pub fn new(model: &'a Model, cache: CacheType) -> Result<Self> {
        Ok(Self {
            model,
            caches: Caches::new(&model.config, cache, 1)?,
            work: Workspace::default(),
        })
    }

    /// Reads further tokens, and gives the logits of the one that follows.
    ///
    /// # Errors
    ///
    /// It fails, and reads none, if there are none, if one is not in the vocabulary, if the context
    /// does not hold them, or if NaN or infinity arises.
    pub fn read(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.all_or_none(|sequence| {
            let hidden = sequence.hidden_states(tokens, Wanted::Last)?;
            sequence.model.logits(&hidden[hidden.len() - sequence.model.config.model_dim..])
        })
    }

    /// The same, but it gives a row of logits for each token.
    ///
    /// # Errors
    ///
    /// It fails as [`read`](Self::read) does.
    pub fn read_each(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.all_or_none(|sequence| {
            sequence.model.logits(&sequence.hidden_states(tokens, Wanted::All)?)
        })
    }

    fn all_or_none(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        let earlier = self.caches.len();
        read(self).inspect_err(|_| self.truncate(earlier))
    }

    /// Forgets all but the first `len` tokens, and keeps the memory.
    pub fn truncate(&mut self, len: usize) {
        self.caches.truncate(len);
    }

    pub(crate) fn hidden_states(&mut self, tokens: &[u32], wanted: Wanted) -> Result<Vec<f32>> {
        self.model.check_tokens(self.caches.len(), tokens)?;
        let mut hidden = Vec::new();
        for part in tokens.chunks(self.model.window()) {
            hidden.extend(self.model.forward(&mut self.caches, part, wanted, &mut self.work)?);
        }
        Ok(hidden)
    }
}

impl fmt::Debug for Sequence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({} tokens)", self.caches.len())
    }
}
