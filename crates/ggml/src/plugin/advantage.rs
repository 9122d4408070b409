//! Where packmat's products are faster than ggml's. Everywhere else, the plug-in stays off.

use std::env;

use packmat_kernels::Target;

/// The kernels for Arm have been tested but never timed, so they must be asked for.
pub(super) fn exists_on(target: Target) -> bool {
    let is_asked_for = env::var_os("PACKMAT_TARGET").is_some_and(|name| !name.is_empty());
    !target.is_fallback() && (cfg!(target_arch = "x86_64") || is_asked_for)
}
