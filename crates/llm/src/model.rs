//! The forward pass. Activations are row-major, with a row for each token.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use packmat_formats::chat::ChatTemplate;
use packmat_formats::side_files::TOKENIZER_FILE;
use packmat_formats::text_model::Tables;
use packmat_formats::transformer::Config;
use packmat_formats::{gemma, gguf};
use packmat_kernels::Precision;
use packmat_tensor::Store;

use crate::attention::{self, Caches, Positions};
use crate::layer::{Layer, Workspace};
use crate::parts::{Loader, Matrix, Norm, multiply};
use crate::{Result, Tokenizer, chat, finite, invalid};

/// The most tokens that are read at a time.
const WINDOW: usize = 512;

/// A transformer that predicts the next token. It shares its weights with their file, and a
/// [`Sequence`](crate::Sequence) runs it.
pub struct Model {
    store: Store,
    pub(crate) config: Arc<Config>,
    pub(crate) embedding: Matrix,
    pub(crate) layers: Vec<Layer>,
    pub(crate) final_norm: Norm,
    pub(crate) output: Matrix,
}

/// The tokens whose hidden states are needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    All,
    Last,
}

impl Model {
    /// Maps a packed model, a GGUF file, a folder of Hugging Face or a file of gemma.cpp.
    ///
    /// # Errors
    ///
    /// It fails if that cannot be read, and as [`new`](Self::new) does.
    pub fn open(path: impl AsRef<Path>, precision: Precision) -> Result<Self> {
        Self::new(&packmat_formats::open(path, &Default::default())?, precision)
    }

    /// Takes the model from open weights, whose products and attention get `precision`.
    ///
    /// # Errors
    ///
    /// It fails if a checksum does not match, if the config is missing or of an unknown architecture, and if
    /// the tensors do not fit it.
    pub fn new(source: &Store, precision: Precision) -> Result<Self> {
        let (store, config) = under_usual_names(source)?;
        let model = Self::without_layers(store, Arc::new(config), precision)?;
        let loader = Loader { store: &model.store, config: &model.config, precision };
        let layers = (0..model.config.layers.len()).map(|index| Layer::new(&loader, index));
        Ok(Self { layers: layers.collect::<Result<_>>()?, ..model })
    }

    /// It can only embed tokens, and give the logits of hidden states. `store` has Hugging Face's names.
    pub(crate) fn without_layers(
        store: Store,
        config: Arc<Config>,
        precision: Precision,
    ) -> Result<Self> {
        let loader = Loader { store: &store, config: &config, precision };
        let table = &[config.vocabulary, config.model_dim];
        let tables = Tables::of(&store, config.tied_output)?;
        Ok(Self {
            embedding: loader.matrix(tables.embedding, table)?,
            layers: Vec::new(),
            final_norm: loader.norm("model.norm", config.model_dim)?,
            output: loader.matrix(tables.output, table)?,
            store,
            config,
        })
    }

    /// Gives attention another precision than the products have.
    #[must_use]
    pub fn with_attention_precision(mut self, precision: Precision) -> Self {
        self.layers.iter_mut().for_each(|layer| layer.attention_precision = precision);
        self
    }

    /// What a user should know, such as why it has no tokenizer.
    pub fn notes(&self) -> &[String] {
        self.store.notes()
    }

    /// The tokenizer that is stored with the model, if there is one.
    ///
    /// # Errors
    ///
    /// It fails if that is not valid.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        self.store.file(TOKENIZER_FILE)?.map(|json| Tokenizer::from_json(&json)).transpose()
    }

    /// The text of a conversation in the model's own template: the user's `words`, and then the start of the
    /// model's turn. There is none if it has no template. Give it to [`Tokenizer::encode_bare`].
    ///
    /// # Errors
    ///
    /// It fails if the template is damaged, or refuses such a conversation.
    pub fn chat_prompt(&self, words: &str) -> Result<Option<String>> {
        ChatTemplate::of(&self.store)?
            .map(|template| chat::first_turn(&template, words))
            .transpose()
    }

    /// The number of different tokens, and so of logits.
    pub fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.config.context
    }

    /// The tokens with which the model ends a text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.config.end_tokens
    }

    /// The most tokens that it reads at a time. Longer texts are read in parts.
    #[doc(hidden)]
    pub fn window(&self) -> usize {
        self.config.context.min(WINDOW)
    }

    /// Fails unless the model can read `tokens` after `earlier` others.
    pub(crate) fn check_tokens(&self, earlier: usize, tokens: &[u32]) -> Result<()> {
        let Config { vocabulary, context, .. } = *self.config;
        if tokens.is_empty() {
            return Err(invalid("there is no token to read"));
        }
        if earlier + tokens.len() > context {
            return Err(invalid(format!("the model's context holds only {context} tokens")));
        }
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => {
                Err(invalid(format!("the token {token} is not among the model's {vocabulary}")))
            }
            None => Ok(()),
        }
    }

    /// Reads `tokens`, as many for each sequence of `caches`, and gives their hidden states.
    pub(crate) fn forward(
        &self,
        caches: &mut Caches,
        tokens: &[u32],
        wanted: Wanted,
        work: &mut Workspace,
    ) -> Result<Vec<f32>> {
        let mut x = self.embed(tokens)?;
        let mut positions = Positions::new(&self.config, caches.advance(tokens.len()));
        for (index, (layer, caches)) in self.layers.iter().zip(caches.layers()).enumerate() {
            layer.attend(&mut x, caches, &mut positions, work, None)?;
            // From here on, no token depends on another.
            if wanted == Wanted::Last && index + 1 == self.layers.len() {
                x.drain(..x.len() - self.config.model_dim);
            }
            layer.feed_forward(&mut x, work, None)?;
        }
        self.final_norm.apply(&mut x)?;
        finite::check(&x, "the last norm", [])?;
        Ok(x)
    }

    /// What the first layer gets for `tokens`.
    pub(crate) fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let Config { model_dim, embedding_scale, .. } = *self.config;
        let mut x = vec![0.0; tokens.len() * model_dim];
        self.embedding.product().look_up_rows(tokens, &mut x)?;
        x.iter_mut().for_each(|value| *value *= embedding_scale);
        finite::check(&x, "the embedding", &self.embedding.tensors)?;
        Ok(x)
    }

    /// The logits of the token that follows each hidden state.
    pub(crate) fn logits(&self, hidden: &[f32]) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        let divided = Vec::from_iter(hidden.iter().map(|value| value / self.config.logit_divisor));
        multiply(self.output.product(), &divided, &mut logits)?;
        finite::check(&logits, "the logits", &self.output.tensors)?;
        attention::soft_cap(&mut logits, self.config.logit_cap);
        Ok(logits)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({}, {} layers)", self.config.architecture.model_type, self.layers.len())
    }
}

/// The tensors under Hugging Face's names, and their config.
pub(crate) fn under_usual_names(source: &Store) -> Result<(Store, Config)> {
    if gguf::describes_tensors(source) {
        return Ok(gguf::in_place(source)?);
    }
    source.verify_checksums()?;
    let store = match gemma::ModelConfig::of(source)? {
        Some(_) => gemma::to_hugging_face(source)?,
        None => source.clone(),
    };
    let config = Config::of(&store).map_err(|error| source.locate(error))?;
    // Those of its opening are about files that a model has no use for.
    Ok((store.with_notes(Vec::new()), config))
}
