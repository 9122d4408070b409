//! Choosing the tensors' types, among those that gemma.cpp reads rightly.

use packmat_tensor::{Codec, DType, Encoding, Entry, PackOptions, counted};

use super::WeightType;
use super::tensors::{EMBEDDING, Split, UP};
use crate::Error;

/// gemma.cpp's types, from the narrowest on.
const WEIGHT_TYPES: [(DType, WeightType); 5] = [
    (DType::Nuq, WeightType::Nuq),
    (DType::Sfp, WeightType::Sfp),
    (DType::I8, WeightType::I8),
    (DType::Bf16, WeightType::Bf16),
    (DType::F32, WeightType::F32),
];

/// Which codecs a source's matrices keep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kept {
    All,
    Compressed,
}

/// Gives each matrix that `options` says nothing about its codec. It may give a note.
pub(super) fn preset_codecs(
    tensors: &[Split<'_>],
    kept: Kept,
    options: &mut PackOptions,
) -> Option<String> {
    let mut requantized = 0;
    for Split { entry, sources } in tensors {
        if entry.shape().len() != 2 || options.override_for(entry).is_some() {
            continue;
        }
        let stored = sources[0].dtype();
        let own = stored.codec().filter(|_| kept == Kept::All || stored.is_compressed());
        let codec = match (options.named_codec(), own) {
            // The embedding is also the output matrix, where sfp's error shows most.
            (None | Some(Encoding::Codec(Codec::Sfp)), None) if entry.name() == EMBEDDING => {
                Codec::Bf16
            }
            (None, _) => own.unwrap_or(Codec::Sfp),
            (Some(_), _) => continue,
        };
        requantized += usize::from(stored.is_compressed() && entry.dtype() != stored);
        options.preset(entry.name(), codec.into());
    }
    (requantized > 0).then(|| {
        format!(
            "requantized {} whose groups do not survive the split form",
            counted(requantized, "tensor")
        )
    })
}

/// Keeps the matrices that need a wider type to gemma.cpp's types and rules.
pub(super) fn limit_widening(tensors: &[Split<'_>], options: &mut PackOptions) {
    options.widen_only_to(has_type);
    for [gate, up] in tensors.array_windows().filter(|[_, up]| up.entry.name().starts_with(UP)) {
        options.widen_together(gate.entry.name(), up.entry.name());
    }
}

fn has_type(dtype: DType) -> bool {
    WEIGHT_TYPES.iter().any(|&(known, _)| known == dtype)
}

/// gemma.cpp ignores the scale of a norm's weights, and has no f16.
pub(super) fn with_plain_norm(entry: Entry) -> Result<Entry, Error> {
    if entry.shape().len() != 1 || entry.dtype() == DType::Bf16 && entry.scale() == 1.0 {
        return Ok(entry);
    }
    entry.decoded(DType::F32)?.with_source_dtype(entry.source_dtype())
}

/// Refuses types that gemma.cpp would abort on or misread, and gives the narrowest.
pub(super) fn check(
    entries: &[Entry],
    options: &PackOptions,
    notes: &mut Vec<String>,
) -> Result<WeightType, Error> {
    let mut dtypes = Vec::new();
    for entry in entries {
        let dtype = options.dtype_for(entry)?;
        let refusal = match broken_rule(entry, dtype, dtypes.last().copied()) {
            Some(rule) => Some(format!("it cannot be {dtype}: gemma.cpp {rule}")),
            None => options.prunes(entry).then(|| "gemma.cpp has no block-sparse tensors".into()),
        };
        if let Some(refusal) = refusal {
            return Err(Error::unsupported(refusal).in_tensor(entry.name()));
        }
        for caveat in caveats(entry, dtype) {
            if !notes.iter().any(|note| note == caveat) {
                notes.push(caveat.into());
            }
        }
        dtypes.push(dtype);
    }
    let narrowest = WEIGHT_TYPES.iter().find(|(dtype, _)| dtypes.contains(dtype));
    Ok(narrowest.map_or(WeightType::Unknown, |&(_, weight_type)| weight_type))
}

/// `previous` is the type of the tensor before `entry`.
fn broken_rule(entry: &Entry, dtype: DType, previous: Option<DType>) -> Option<&'static str> {
    if !has_type(dtype) {
        Some("has no such type")
    } else if entry.shape().len() == 1 && dtype.is_compressed() {
        Some("needs norms in bf16 or f32")
    } else if entry.name().starts_with(UP) && previous != Some(dtype) {
        Some("needs both gating matrices in one type")
    } else if entry.name() == EMBEDDING && dtype == DType::Nuq {
        Some("cannot look up a NUQ embedding")
    } else {
        None
    }
}

fn caveats(entry: &Entry, dtype: DType) -> impl Iterator<Item = &'static str> {
    let is_huge = dtype.size_of(entry.shape().count()) >= 1 << 31;
    let all = [
        (
            dtype == DType::Nuq,
            "gemma.cpp reads nuq only if it was built with GEMMA_ENABLE_NUQ=1, and its commit 3ed403e \
             decodes nuq wrongly on CPUs with AVX-512 VBMI (Ice Lake, Zen 4 and later); build it for AVX2 there",
        ),
        (
            dtype == DType::I8 && entry.shape()[0] >= 1024,
            "gemma.cpp cannot convert large i8 tensors to bf16 when loading; leave that mode off",
        ),
        (
            is_huge && matches!(dtype, DType::F32 | DType::Nuq | DType::I8),
            "a tensor has 2 GiB or more, so gemma.cpp must memory-map the file",
        ),
    ];
    all.into_iter().filter_map(|(applies, caveat)| applies.then_some(caveat))
}
