//! Installing the C interface.

use std::path::Path;

use anyhow::Result;

use crate::shell::{Run, cargo, copy_into, root, target_dir};

pub(crate) fn install(prefix: &Path) -> Result<()> {
    cargo("build --release --package packmat-c").run()?;
    let [source, built] = [root().join("crates/c"), target_dir().join("release")];
    let shared = format!("libpackmat.{}", std::env::consts::DLL_EXTENSION);
    for (file, folder) in [
        (source.join("include/packmat.h"), "include"),
        (source.join("packmat.pc"), "lib/pkgconfig"),
        (built.join("libpackmat.a"), "lib"),
        (built.join(shared), "lib"),
    ] {
        println!("{}", copy_into(&file, &prefix.join(folder))?.display());
    }
    Ok(())
}
