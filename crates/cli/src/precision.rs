//! The flags that choose a product's precision.

use packmat_kernels::Precision;

#[derive(clap::Args)]
pub(crate) struct PrecisionFlags {
    /// exact; fast, which rounds to 16-bit integers; or int8, which rounds to 8-bit ones
    #[arg(long, value_name = "NAME", default_value_t)]
    precision: Precision,
    /// The same as --precision fast
    #[arg(long, conflicts_with = "precision")]
    fast: bool,
}

impl PrecisionFlags {
    pub(crate) fn chosen(&self) -> Precision {
        if self.fast { Precision::Fast } else { self.precision }
    }
}
