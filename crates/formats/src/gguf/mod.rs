//! GGUF, the files of llama.cpp.
//!
//! [`open`](crate::open) or [`read`] gives a file as a `Store`, with its tensors mapped as they are.
//! [`Metadata::of`] gives its typed keys. To write one, pass what [`convert`] gives to [`pack`]:
//!
//! ```
//! use packmat_formats::gguf::{self, Metadata, Value};
//! use packmat_formats::tensor::{Bytes, DType, Entry, Ggml, PackOptions, Store, Tensor};
//!
//! let weights: Vec<f32> = (0..8 * 256).map(|i| (i as f32).sin()).collect();
//! let mut store = Store::default();
//! store.insert(Entry::new("w", Tensor::from_values([8, 256], weights)?))?;
//! let mut metadata = Metadata::default();
//! metadata.insert("example.steps", 1000u32);
//! metadata.attach_to(&mut store);
//!
//! let converted = gguf::convert(&store, &PackOptions::default().codec(Ggml::Q4_K))?;
//! let mut file = Vec::new();
//! gguf::pack(&converted.store, &mut file, &converted.options, &())?;
//!
//! let opened = gguf::read(Bytes::new(file))?;
//! assert_eq!(opened.get("w")?.dtype(), DType::Ggml(Ggml::Q4_K));
//! assert_eq!(Metadata::of(&opened)?.unwrap().get("example.steps"), Some(Value::U32(1000)));
//! # Ok::<(), packmat_formats::Error>(())
//! ```

mod container;
mod convert;
mod file_type;
mod imatrix;
mod keys;
mod model;
mod recipe;
mod tokenizer;
mod unquantized;

pub(crate) use container::open;
pub use container::{Array, Metadata, Value, pack, read};
#[doc(hidden)]
pub use container::{plan, write};
pub use convert::convert;
#[doc(hidden)]
pub use imatrix::write_imatrix;
pub(crate) use imatrix::{read_legacy_imatrix, statistics_under_all_names};
pub use model::to_hugging_face;
#[doc(hidden)]
pub use model::{describes_tensors, in_place, is_model, stored_names, tensors_in_place};
pub use recipe::Recipe;
#[doc(hidden)]
pub use unquantized::spare_unquantized;
