//! Naming an option in a message as the user would give it.

use std::fmt::Display;

/// How a request was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// Through this crate.
    Rust,
    /// Through the C library, which has too few options to follow advice.
    C,
    /// With the `packmat` command.
    Command,
    /// With the Python package.
    Python,
}

impl Interface {
    /// `name` is that of a request's field.
    pub(crate) fn option(self, name: &str) -> String {
        match self {
            Self::Command => format!("--{}", name.replace('_', "-")),
            Self::Rust | Self::C | Self::Python => format!("`{name}`"),
        }
    }

    pub(crate) fn switch(self, name: &str, is_on: bool) -> String {
        match self {
            Self::Command if is_on => self.option(name),
            Self::Command => self.option(name) + "=false",
            Self::Python => format!("`{name}={}`", if is_on { "True" } else { "False" }),
            Self::Rust | Self::C => format!("`{name} = {is_on}`"),
        }
    }

    /// What gives the tensor `name` that codec.
    pub(crate) fn codec_for(self, name: &str, codec: impl Display) -> String {
        match self {
            Self::Command => format!("--tensor '{name}={codec}'"),
            Self::Python => format!("`tensor={{{name:?}: \"{codec}\"}}`"),
            Self::Rust | Self::C => format!("{codec} for it in `tensor`"),
        }
    }

    pub(crate) fn no_calibration(self) -> &'static str {
        match self {
            Self::Command => "--calibration none",
            Self::Python => "`calibration=\"none\"`",
            Self::C => "the calibration \"none\"",
            Self::Rust => "`CalibrationChoice::Off`",
        }
    }

    pub(crate) fn folder_as_output(self) -> &'static str {
        match self {
            Self::Command => "-o DIR/",
            Self::Rust | Self::C | Self::Python => "an output that ends in \"/\"",
        }
    }

    pub(crate) fn unpack_to_hugging_face(self) -> &'static str {
        match self {
            Self::Command => "`unpack --hf`",
            Self::Python => "`unpack` with `hf=True`",
            Self::Rust | Self::C => "`Unpack` with `hf`",
        }
    }

    pub(crate) fn list_of_names(self) -> &'static str {
        match self {
            Self::Command => "`packmat inspect`",
            Self::Python => "`list(packmat.open(path))`",
            Self::Rust | Self::C => "`Store::entries`",
        }
    }
}
