//! Takes ggml's layouts and numbers from the headers of the llama.cpp in `LLAMA_CPP_DIR`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Earlier ones cannot say how finely a product must keep its inputs.
const OLDEST_VERSION: [u32; 3] = [0, 25, 0];
const HEADERS: &str = "#include <ggml-backend-impl.h>\n#include <ggml-impl.h>";
/// Regular expressions for the functions that the plug-in calls.
const FUNCTIONS: [&str; 6] = [
    "ggml_(version|commit|log_internal|nbytes)",
    "ggml_(init|free|new_tensor_2d|new_tensor_3d|new_graph_custom|build_forward_expand)",
    "ggml_(mul_mat|mul_mat_id|custom_4d)",
    "ggml_backend_(free|load_all|register|reg_count|reg_get_proc_address)",
    "ggml_backend_dev_(backend_reg|by_type|count|init|supports_op)",
    "ggml_backend_(buffer_free|buffer_is_host|buft_alloc_buffer|buft_name|cpu_buffer_type)",
];
const TYPES: &str =
    "ggml_(custom_op_params|prec|tensor_flag|backend_dev_get_extra_bufts_t|backend_reg)";

fn main() -> Result<()> {
    println!("cargo::rerun-if-env-changed=LLAMA_CPP_DIR");
    println!("cargo::rustc-check-cfg=cfg(has_headers)");
    // Without it the workspace still builds, and the library only says what it lacks.
    let Some(tree) = env::var_os("LLAMA_CPP_DIR") else { return Ok(()) };
    let ggml = find_ggml(Path::new(&tree))?;
    let version @ [major, minor, patch] = version(&ggml)?;
    ensure!(
        version >= OLDEST_VERSION,
        "{tree:?} has ggml {major}.{minor}, and the plug-in needs {}.{} or later; update llama.cpp",
        OLDEST_VERSION[0],
        OLDEST_VERSION[1],
    );
    let out = PathBuf::from(env::var_os("OUT_DIR").context("cargo names no OUT_DIR")?);
    bindings(&ggml)?.write_to_file(out.join("ggml.rs"))?;
    println!("cargo::rustc-cfg=has_headers");
    println!("cargo::rustc-env=GGML_VERSION={major}.{minor}.{patch}");
    println!("cargo::rustc-env=GGML_COMMIT={}", commit(&ggml).unwrap_or_default());
    if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        // ggml's CPU device keeps pointers into the library, so it must never be unloaded.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
    link_as_backend(&out)
}

/// ggml's backends have a hyphen in their names, which cargo does not allow a library. So a link of that
/// name goes into the folder that cargo puts the library in.
fn link_as_backend(out: &Path) -> Result<()> {
    let profile = out.ancestors().find(|folder| folder.ends_with("build")).and_then(Path::parent);
    let Some(link) = profile.map(|folder| folder.join("libggml-packmat.so")) else { return Ok(()) };
    #[cfg(unix)]
    if !link.is_symlink() {
        std::os::unix::fs::symlink("libggml_packmat.so", &link)
            .with_context(|| format!("cannot make {link:?}"))?;
    }
    Ok(())
}

fn find_ggml(tree: &Path) -> Result<PathBuf> {
    // A build script does not run in the folder that cargo was called in.
    ensure!(tree.is_absolute(), "LLAMA_CPP_DIR must be an absolute path, and is {tree:?}");
    let ggml = tree.join("ggml");
    ensure!(
        ggml.join("src/ggml-backend-impl.h").exists(),
        "LLAMA_CPP_DIR must be llama.cpp's source tree, but {tree:?} has no ggml/src/ggml-backend-impl.h"
    );
    Ok(ggml)
}

fn bindings(ggml: &Path) -> Result<bindgen::Bindings> {
    let folders = ["include", "src"].map(|folder| format!("-I{}", ggml.join(folder).display()));
    bindgen::builder()
        .header_contents("headers.h", HEADERS)
        .clang_args(folders)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(TYPES)
        .allowlist_var("GGML_(BACKEND_API_VERSION|MAX_SRC|N_TASKS_MAX)")
        .dynamic_library_name("Functions")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .wrap_unsafe_ops(true)
        .generate()
        .context("ggml's headers cannot be read")
}

/// What `ggml_version` gives in a build of this tree.
fn version(ggml: &Path) -> Result<[u32; 3]> {
    let path = ggml.join("CMakeLists.txt");
    println!("cargo::rerun-if-changed={}", path.display());
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
    let part = |name: &str| {
        let (_, rest) = text.split_once(&format!("set(GGML_VERSION_{name} "))?;
        rest.split_once(')')?.0.parse().ok()
    };
    let parts = || Some([part("MAJOR")?, part("MINOR")?, part("PATCH")?]);
    parts().with_context(|| format!("{path:?} does not give ggml's version; update llama.cpp"))
}

/// There is none unless git tracks the tree. One that merely lies inside another repository does not
/// change with that repository's commits.
fn commit(ggml: &Path) -> Option<String> {
    let git = |arguments: &[&str]| {
        let output = Command::new("git").args(arguments).current_dir(ggml).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    git(&["ls-files", "--error-unmatch", "include/ggml.h"])?;
    let history = ggml.join(git(&["rev-parse", "--git-path", "logs/HEAD"])?);
    if history.exists() {
        println!("cargo::rerun-if-changed={}", history.display());
    }
    git(&["rev-parse", "HEAD"])
}
