//! Packing a model into a file.

use std::ffi::c_char;
use std::path::Path;

use packmat_console::output::spare_inputs;
use packmat_formats::{checkpoint, gguf, open, open_calibration};
use packmat_tensor::{AtomicFile, Encoding, Error, PackOptions};

use crate::arguments::{path, text};
use crate::status::{Status, report};

/// Packs all that packmat_model_open() takes into a GGUF file if the name `output` ends in ".gguf", and
/// otherwise into an .sbs file. It works on packmat's pool of threads. The file appears whole or not at all,
/// and never replaces an input.
///
/// `codec` is that of the weight matrices, such as "tcq4" or "q4_k", or null for 8 bits. `calibration` is a
/// file of statistics or an importance matrix, or null. Below 8 bits, it makes the error far smaller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packmat_pack(
    source: *const c_char,
    output: *const c_char,
    codec: *const c_char,
    calibration: *const c_char,
) -> Status {
    // SAFETY: the caller vouches for the pointers.
    report(|| unsafe {
        let codec = (!codec.is_null()).then(|| text("codec", codec)).transpose()?;
        let calibration =
            (!calibration.is_null()).then(|| path("calibration", calibration)).transpose()?;
        let encoding = codec.map(str::parse).transpose()?;
        Ok(pack(path("source", source)?, path("output", output)?, encoding, calibration)?)
    })
}

fn pack(
    source: &Path,
    output: &Path,
    encoding: Option<Encoding>,
    calibration: Option<&Path>,
) -> Result<(), Error> {
    let store = open(source, &Default::default())?;
    spare_inputs(output, store.sources().iter().map(AsRef::as_ref).chain(calibration))?;
    let mut options = encoding.into_iter().fold(PackOptions::default(), PackOptions::codec);
    if let Some(path) = calibration {
        options = options.calibration(open_calibration(path, &Default::default())?);
    }
    let at_output = |error| Error::from(error).in_file(output);
    let mut file = AtomicFile::create(output).map_err(at_output)?;
    if output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf")) {
        let converted = gguf::convert(&store, &options)?;
        gguf::pack(&converted.store, &mut file, &converted.options, &())?;
    } else {
        let converted = checkpoint::for_packing(&store, &options)?;
        packmat_tensor::pack(&converted.store, &mut file, &converted.options, &())?;
    }
    file.commit().map(drop).map_err(at_output)
}
