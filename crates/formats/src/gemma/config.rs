//! The `config` blob.

use packmat_fields::{Enum, Record, Visitor};
use packmat_tensor::Store;
use serde::Serialize;

use crate::Error;

macro_rules! stored_enum {
    ($(#[$doc:meta])+ $name:ident { $($(#[$attribute:meta])* $variant:ident = $number:literal,)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum $name {
            $($(#[$attribute])* $variant = $number,)+
        }

        impl Enum for $name {
            fn number(self) -> u32 {
                self as u32
            }

            fn from_number(number: u32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }
    };
}

stored_enum! {
    /// The models that gemma.cpp has known.
    Model {
        #[default] Unknown = 0, Gemma1_2b = 1, Gemma1_7b = 2, Gemma2_9b = 3, Gemma2_27b = 4, Griffin2b = 5, Tiny = 6,
        Gemma2_2b = 7, PaliGemma224 = 8, PaliGemma448 = 9, PaliGemma2_3b224 = 10, PaliGemma2_3b448 = 11,
        PaliGemma2_10b224 = 12, PaliGemma2_10b448 = 13, Gemma3_4b = 14, Gemma3_1b = 15, Gemma3_12b = 16,
        Gemma3_27b = 17, Gemma3_270m = 18,
    }
}

stored_enum! {
    /// How prompts are wrapped.
    Wrapping {
        InstructionTuned = 0,
        #[default] Pretrained = 1,
        /// In a config with [`flat_vision`](ModelConfig::flat_vision), this means PaliGemma.
        Gemma3Vlm = 2,
        PaliGemma = 3,
    }
}

stored_enum! {
    /// The narrowest type among a model's tensors.
    WeightType { #[default] Unknown = 0, F32 = 1, Bf16 = 2, Sfp = 3, Nuq = 4, F64 = 5, U32 = 6, U64 = 7, I8 = 8, }
}

stored_enum! {
    /// What queries are divided by: the square root of this.
    QueryScale { #[default] QkvDim = 0, ModelDimPerHead = 1, }
}

stored_enum! {
    /// The kind of a layer.
    LayerType {
        #[default] Gemma = 0,
        /// ViT among a current config's vision layers, and Griffin elsewhere.
        GriffinOrVit = 1,
        /// ViT, as numbered until mid-2025.
        OldVit = 2,
    }
}

stored_enum! {
    /// What follows attention and the feed-forward block.
    PostNorm { #[default] None = 0, RmsNorm = 1, }
}

stored_enum! {
    /// The activation of the feed-forward block.
    Activation { #[default] Gelu = 0, }
}

stored_enum! {
    /// What is applied to queries and keys.
    PostQk { #[default] Rope = 0, HalfRope = 1, }
}

/// Declares a struct with its defaults, and a method that visits the fields before the `;`.
macro_rules! stored_struct {
    ($(#[$doc:meta])+ $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty $(= $default:expr)? => $visit:ident,)+
        $(; $($(#[$rest_doc:meta])* $rest:ident: $rest_type:ty $(= $rest_default:expr)?,)+)?
    }) => {
        $(#[$doc])+
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)+
            $($($(#[$rest_doc])* pub $rest: $rest_type,)+)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($field: stored_struct!(@or_default $($default)?),)+
                    $($($rest: stored_struct!(@or_default $($rest_default)?),)+)?
                }
            }
        }

        impl $name {
            fn visit_listed(&mut self, v: &mut impl Visitor) -> Result<(), packmat_fields::Error> {
                $(v.$visit(&mut self.$field)?;)+
                Ok(())
            }
        }
    };
    (@or_default) => { Default::default() };
    (@or_default $default:expr) => { $default };
}

stored_struct! {
    /// The sizes and options of one layer.
    LayerConfig {
        model_dim: u32 => field,
        griffin_dim: u32 => field,
        ff_hidden_dim: u32 => field,
        heads: u32 => field,
        kv_heads: u32 => field,
        qkv_dim: u32 => field,
        conv1d_width: u32 => field,
        ff_biases: bool => field,
        softmax_attn_output_biases: bool => field,
        optimized_gating: bool = true => field,
        post_norm: PostNorm => enumeration,
        layer_type: LayerType => enumeration,
        activation: Activation => enumeration,
        post_qk: PostQk => enumeration,
        use_qk_norm: Option<bool> => field,
    }
}

stored_struct! {
    /// The vision tower. A text model has no layers here.
    VitConfig {
        model_dim: u32 => field,
        seq_len: u32 => field,
        num_scales: u32 => field,
        patch_width: u32 = 14 => field,
        image_size: u32 = 224 => field,
        layer_configs: Vec<LayerConfig> => field,
        pool_dim: Option<u32> => field,
    }
}

stored_struct! {
    /// A model's sizes and options, under gemma.cpp's names.
    ///
    /// A field that is `None` did not exist in the file's era, and is left out again when the
    /// config is written, so that it keeps its bytes.
    ModelConfig {
        model_family_version: u32 = 1 => field,
        display_name: String => field,
        model: Model => enumeration,
        wrapping: Wrapping => enumeration,
        weight: WeightType => enumeration,
        /// 0 until mid-2025: count `layer_configs` instead.
        num_layers: u32 => field,
        model_dim: u32 => field,
        vocab_size: u32 => field,
        max_seq_len: u32 => field,
        num_tensor_scales: u32 => field,
        /// 0 for none.
        att_cap: f32 => field,
        /// 0 for none.
        final_cap: f32 => field,
        absolute_pe: bool => field,
        use_local_attention: bool => field,
        query_scale: QueryScale => enumeration,
        layer_configs: Vec<LayerConfig> => field,
        /// One per layer. It is `max_seq_len` for a global layer.
        attention_window_sizes: Vec<u32> => field,
        norm_num_groups: u32 = 1 => field,
        ;
        vit_config: VitConfig,
        pool_dim: Option<u32>,
        eos_id: Option<i32>,
        secondary_eos_id: Option<i32>,
        scale_base_names: Option<Vec<String>>,
        /// Whether the vision fields stand in this record itself, as they did until early 2025.
        flat_vision: bool,
    }
}

impl Record for LayerConfig {
    fn visit(&mut self, v: &mut impl Visitor) -> Result<(), packmat_fields::Error> {
        self.visit_listed(v)
    }
}

impl Record for VitConfig {
    fn visit(&mut self, v: &mut impl Visitor) -> Result<(), packmat_fields::Error> {
        self.visit_listed(v)
    }
}

#[derive(Clone, Default)]
struct Stored<const FLAT: bool>(ModelConfig);

impl<const FLAT: bool> Record for Stored<FLAT> {
    fn visit(&mut self, v: &mut impl Visitor) -> Result<(), packmat_fields::Error> {
        let config = &mut self.0;
        config.visit_listed(v)?;
        config.flat_vision = FLAT;
        if FLAT {
            let vit = &mut config.vit_config;
            v.field(&mut vit.model_dim)?;
            v.field(&mut vit.seq_len)?;
            v.field(&mut vit.num_scales)?;
            v.field(&mut vit.layer_configs)?;
            v.field(&mut vit.patch_width)?;
            return v.field(&mut vit.image_size);
        }
        v.field(&mut config.vit_config)?;
        v.field(&mut config.pool_dim)?;
        v.field(&mut config.eos_id)?;
        v.field(&mut config.secondary_eos_id)?;
        v.field(&mut config.scale_base_names)
    }
}

/// The fields that all eras share, and the word after them.
#[derive(Clone, Default)]
struct Probe(ModelConfig, u32);

impl Record for Probe {
    fn visit(&mut self, v: &mut impl Visitor) -> Result<(), packmat_fields::Error> {
        self.0.visit_listed(v)?;
        v.field(&mut self.1)
    }
}

impl ModelConfig {
    /// Decodes a config of any era.
    ///
    /// # Errors
    ///
    /// It fails if the bytes are damaged or more than 1 MiB, or name a model or an option that is
    /// unknown.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Error::check_limit("the size of the config", bytes.len() as u64, 1 << 20)?;
        Self::parse(bytes).map_err(|error| match error {
            packmat_fields::Error::Enum { .. } => Error::unsupported(format!(
                "in its config, {error}; a newer gemma.cpp may have written it"
            )),
            error => error.into(),
        })
    }

    fn parse(bytes: &[u8]) -> Result<Self, packmat_fields::Error> {
        // That word is the length of the vision record, unless it cannot be one.
        let probe = packmat_fields::read::<Probe>(bytes)?;
        Ok(if probe.value.1 == 0 || probe.value.1 as usize > probe.extra {
            packmat_fields::read::<Stored<true>>(bytes)?.value.0
        } else {
            packmat_fields::read::<Stored<false>>(bytes)?.value.0
        })
    }

    /// Encodes the config in the layout of its era.
    ///
    /// # Errors
    ///
    /// It fails for what the encoding cannot hold, such as a name that is not ASCII or a number
    /// that is not finite.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        if self.flat_vision {
            packmat_fields::write(&Stored::<true>(self.clone()), &mut bytes)?;
        } else {
            packmat_fields::write(&Stored::<false>(self.clone()), &mut bytes)?;
        }
        Ok(bytes)
    }

    /// The config of a gemma.cpp file, if it has one.
    ///
    /// # Errors
    ///
    /// It fails as [`from_bytes`](Self::from_bytes) does, and if the checksum does not match.
    pub fn of(store: &Store) -> Result<Option<Self>, Error> {
        store
            .blob(super::CONFIG_KEY)?
            .map(|bytes| Self::from_bytes(&bytes).map_err(|error| store.locate(error)))
            .transpose()
    }
}
