//! The names that Hugging Face's libraries give to the files beside a model's weights.

/// The model's architecture and sizes.
pub const CONFIG_FILE: &str = "config.json";
/// The end tokens, and the settings of sampling.
pub const GENERATION_FILE: &str = "generation_config.json";
/// A tokenizer of any kind.
pub const TOKENIZER_FILE: &str = "tokenizer.json";
/// A SentencePiece tokenizer.
pub const SENTENCEPIECE_FILE: &str = "tokenizer.model";
/// The special tokens, and often the chat template.
pub const TOKENIZER_SETTINGS_FILE: &str = "tokenizer_config.json";
/// The chat template, where it has a file of its own.
pub const TEMPLATE_FILE: &str = "chat_template.jinja";
