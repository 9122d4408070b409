//! What a config says about each layer's window and rotations.

use serde_json::{Value, json};

use super::settings::{Settings, not_implemented};
use super::{Architecture, Rope, Scaling, WindowRule};
use crate::Error;

const MOST_LAYERS: usize = 1000;

/// How far back a layer looks, and how it encodes positions.
#[derive(Clone, Debug, PartialEq)]
pub struct Reach {
    /// The positions that a token sees, with its own. `None` stands for all before it.
    pub window: Option<usize>,
    /// Its rotations.
    pub rope: Rope,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Attention {
    Full,
    Sliding,
}

impl Attention {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding => "sliding_attention",
        }
    }
}

/// What the settings of the layers depend on.
pub(super) struct Layers<'a> {
    pub(super) settings: &'a Settings,
    pub(super) architecture: &'a Architecture,
    pub(super) head_dim: usize,
    pub(super) context: usize,
}

impl Layers<'_> {
    pub(super) fn all(&self) -> Result<Vec<Reach>, Error> {
        let count = self.settings.size("num_hidden_layers", self.architecture.usual.layers)?;
        Error::check_limit("num_hidden_layers in config.json", count as u64, MOST_LAYERS)?;
        if let Value::Array(listed) = &self.settings.0["layer_types"]
            && listed.len() < count
        {
            let message =
                format!("config.json lists {} layer_types for {count} layers", listed.len());
            return Err(Error::invalid(message));
        }
        let kinds = (0..count).map(|layer| self.attention(layer)).collect::<Result<Vec<_>, _>>()?;
        let mut layers: Vec<Reach> = Vec::new();
        for (layer, &kind) in kinds.iter().enumerate() {
            let earlier = kinds[..layer].iter().position(|&other| other == kind);
            layers.push(earlier.map_or_else(|| self.reach(kind), |at| Ok(layers[at].clone()))?);
        }
        Ok(layers)
    }

    fn attention(&self, layer: usize) -> Result<Attention, Error> {
        let settings = self.settings;
        if let name @ Value::String(_) = &settings.0["layer_types"][layer] {
            let kind =
                [Attention::Full, Attention::Sliding].into_iter().find(|kind| name == kind.name());
            let has_windows = self.architecture.windows != WindowRule::Never;
            let kind = kind.filter(|&kind| kind == Attention::Full || has_windows);
            return kind.ok_or_else(|| not_implemented("one of its layer_types", name));
        }
        let window = settings.0.get("sliding_window");
        let is_sliding = match self.architecture.windows {
            WindowRule::Never => false,
            WindowRule::UnlessNull => window.is_none_or(|window| !window.is_null()),
            WindowRule::IfGiven => window.is_some_and(|window| !window.is_null()),
            WindowRule::IfSwitchedOn => {
                settings.flag("use_sliding_window")? && window != Some(&Value::Null)
            }
            WindowRule::FromLayer => {
                settings.flag("use_sliding_window")?
                    && layer >= settings.optional("max_window_layers")?.unwrap_or(28)
            }
            WindowRule::Alternating => layer.is_multiple_of(2),
            WindowRule::Pattern => {
                let usual = settings.size("_sliding_window_pattern", Some(6))?;
                !(layer + 1).is_multiple_of(settings.size("sliding_window_pattern", Some(usual))?)
            }
        };
        Ok(if is_sliding { Attention::Sliding } else { Attention::Full })
    }

    fn reach(&self, kind: Attention) -> Result<Reach, Error> {
        let window =
            (kind == Attention::Sliding).then(|| self.settings.size("sliding_window", Some(4096)));
        Ok(Reach { window: window.transpose()?, rope: self.rope(kind)? })
    }

    /// Gemma 3 takes `rope_parameters` only by the kind of layer, and `rope_scaling` only for its
    /// full layers.
    fn rope(&self, kind: Attention) -> Result<Rope, Error> {
        let all = &self.settings.0["rope_parameters"];
        let scaling = &self.settings.0["rope_scaling"];
        let has_two_ropes = self.architecture.windows == WindowRule::Pattern;
        let is_by_kind = has_two_ropes || all.get(kind.name()).is_some();
        let usual_base = self.architecture.usual.rope_base;
        let (scaling, parameters, base_name, usual_base) = match (has_two_ropes, kind) {
            (true, Attention::Full) => (scaling, &all[kind.name()], "rope_theta", usual_base),
            (true, Attention::Sliding) => {
                (&Value::Null, &all[kind.name()], "rope_local_base_freq", 1e4)
            }
            _ => (scaling, all.get(kind.name()).unwrap_or(all), "rope_theta", usual_base),
        };
        let is_scaled = !scaling.is_null() && *scaling != json!({});
        let (name, chosen) =
            if is_scaled { ("rope_scaling", scaling) } else { ("rope_parameters", parameters) };
        let base_in = |name: &str, settings: &Value| match &settings["rope_theta"] {
            Value::Null => Ok(None),
            base => base.as_f64().map(Some).ok_or_else(|| not_implemented(name, settings)),
        };
        let outer_base = self.settings.optional(base_name)?.unwrap_or(usual_base);
        let base = match (base_in(name, chosen)?, base_in("rope_parameters", parameters)?) {
            (None, Some(base)) if base != outer_base && !has_two_ropes => {
                return Err(Error::invalid(format!(
                    "config.json has a rope_scaling, for which Transformers drops the rope_theta of its rope_parameters, {base}; put the scaling into those"
                )));
            }
            (own, of_parameters) => own.or(of_parameters).unwrap_or(outer_base),
        };
        if base <= 0.0 {
            return Err(Error::invalid(format!("config.json sets {base_name} to {base}")));
        }
        // As Phi-3 has it, this may stand outside, and then wins.
        const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
        let mut settings = chosen.clone();
        if settings.is_object() && !is_by_kind && !self.settings.0[ORIGINAL_CONTEXT].is_null() {
            settings[ORIGINAL_CONTEXT] = self.settings.size(ORIGINAL_CONTEXT, None)?.into();
        }
        let scaling = Scaling::parse(&settings, base, self.head_dim, self.context)
            .ok_or_else(|| not_implemented(name, chosen))?;
        Ok(Rope { base, scaling })
    }
}
