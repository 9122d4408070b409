//! The two ways in which the plug-in is loaded, and what it holds from then on.

mod advantage;
mod attention;
mod backend;
mod device;
mod graph;
mod host;
mod placement;
mod product;
mod scaling;
mod sys;
mod tensor;

use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::OnceLock;

use packmat_kernels::Target;
use packmat_kernels::simd::TargetError;

use self::backend::CpuFunctions;
use self::device::Tables;
use self::host::Host;
use crate::tell;

static PLUGIN: OnceLock<Option<Plugin>> = OnceLock::new();

struct Plugin {
    host: Host,
    cpu: CpuFunctions,
    tables: Tables,
}

/// Why the plug-in stays off.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error(transparent)]
    Target(#[from] TargetError),
    #[error("its {0} kernels are not known to be faster than ggml's")]
    NoAdvantage(Target),
}

impl Plugin {
    /// Checks the host the first time, and says what came of it.
    fn start() -> Option<&'static Self> {
        let mut is_new = false;
        let plugin = PLUGIN.get_or_init(|| {
            is_new = true;
            let refuse = |refusal| tell(format_args!("the plug-in is off, because {refusal}"));
            Self::new().map_err(refuse).ok()
        });
        let plugin = plugin.as_ref()?;
        if is_new {
            crate::team::cores();
            backend::intercept_cpu(&plugin.host);
            tell(format_args!("the plug-in is on, with the target {}", Target::default()));
        }
        Some(plugin)
    }

    fn new() -> Result<Self, Refusal> {
        let host = Host::find()?;
        let target = Target::from_env()?;
        if !advantage::exists_on(target) {
            return Err(Refusal::NoAdvantage(target));
        }
        Ok(Self { cpu: CpuFunctions::of(&host)?, tables: Tables::new(&host), host })
    }

    /// For the functions that ggml calls, which it learns of only from a plug-in that has started.
    fn get() -> &'static Self {
        PLUGIN.get().and_then(Option::as_ref).expect("the plug-in has started")
    }
}

/// Keeps a panic from unwinding into ggml, which would end the process.
fn guarded<T>(after_panic: T, work: impl FnOnce() -> T) -> T {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or(after_panic)
}

/// What `ggml_backend_load` calls, as it does for the library in `GGML_BACKEND_PATH`.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> sys::ggml_backend_reg_t {
    guarded(None, Plugin::start).map_or(ptr::null_mut(), |plugin| plugin.tables.registration)
}

/// Most builds of llama.cpp never read `GGML_BACKEND_PATH`. This lets `LD_PRELOAD` bring the plug-in into
/// those too: the system calls it once the program's own libraries are ready.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn register() {
        guarded((), || {
            // The variable also reaches programs that have nothing to do with ggml.
            if host::load_backends()
                && let Some(plugin) = Plugin::start()
            {
                // SAFETY: the registration is complete and never freed. ggml ignores a second one.
                unsafe { plugin.host.ggml.ggml_backend_register(plugin.tables.registration) };
            }
        });
    }
    register
};
