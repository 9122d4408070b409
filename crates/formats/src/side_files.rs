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
/// The same, as the processors of models that see images have it.
pub const JSON_TEMPLATE_FILE: &str = "chat_template.json";
/// The special tokens, in older checkpoints.
pub const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
/// The ids of the tokens that were added to the vocabulary, in older checkpoints.
pub const ADDED_TOKENS_FILE: &str = "added_tokens.json";
/// The settings of an adapter, which changes the weights beside it.
pub const ADAPTER_FILE: &str = "adapter_config.json";
/// The quantization of a checkpoint from NVIDIA's ModelOpt.
pub const MODELOPT_FILE: &str = "hf_quant_config.json";
/// The keys of the GGUF file that the tensors came from. It is a GGUF file without tensors.
pub const GGUF_METADATA_FILE: &str = "gguf.metadata";
