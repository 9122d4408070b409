//! The flag that chooses a product's precision.

use packmat_kernels::Precision;

#[derive(clap::Args)]
pub(crate) struct PrecisionFlag {
    /// exact; fast, which rounds to 16-bit integers; or int8, which rounds to 8-bit ones
    #[arg(long = "precision", value_name = "NAME", default_value_t)]
    pub(crate) chosen: Precision,
}
