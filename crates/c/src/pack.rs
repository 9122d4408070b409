//! Packing a model into a file.

use std::ffi::c_char;

use packmat_files::{CalibrationChoice, Interface, Pack};

use crate::arguments::{path, text};
use crate::status::{Status, report};

/// Packs all that packmat_model_open() takes into a GGUF file if the name `output` ends in ".gguf", and
/// otherwise into an .sbs file, as the command `packmat pack` does. It works on packmat's pool of threads. The file appears whole or not at all,
/// and replaces no input other than the source's own file.
///
/// `codec` is that of the weight matrices, such as "tcq4" or "q4_k_m", or null for 8 bits. Below 8 bits, a
/// language model calibrates itself, which takes minutes and makes the error far smaller. Unless `calibration` is null, it
/// names a file of statistics or an importance matrix to use instead, or is "none".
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
        let mut pack = Pack::new(path("source", source)?, path("output", output)?);
        pack.codec = codec.map(str::parse).transpose()?;
        pack.calibration = calibration.map(CalibrationChoice::of_argument).unwrap_or_default();
        pack.interface = Interface::C;
        pack.prepare()?.finish()?;
        Ok(())
    })
}
