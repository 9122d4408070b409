//! Where packmat's products are faster than ggml's. Everywhere else, the plug-in leaves them to ggml.

use std::env;

use packmat_kernels::Target;
use packmat_kernels::tensor::DType;

use super::product::ProductNode;

/// From so many inputs on, a GEMM is ahead of ggml for every type.
const LEAST_BATCH_OF_GEMM: usize = 4;

/// The kernels for Arm have been tested but never timed, so they must be asked for.
pub(super) fn exists_on(target: Target) -> bool {
    let is_asked_for = env::var_os("PACKMAT_TARGET").is_some_and(|name| !name.is_empty());
    !target.is_fallback() && (cfg!(target_arch = "x86_64") || is_asked_for)
}

pub(super) fn exists_for(product: &ProductNode<'_>) -> bool {
    let [results, _] = product.results.rows.shape;
    exists_for_every_batch(product) || results >= LEAST_BATCH_OF_GEMM * product.experts()
}

pub(super) fn exists_for_every_batch(product: &ProductNode<'_>) -> bool {
    match product.dtype {
        DType::Ggml(codec) => packmat_kernels::has_gemv(codec),
        _ => true,
    }
}
