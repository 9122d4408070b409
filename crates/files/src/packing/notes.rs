//! What a user should know about how the tensors were packed.

use std::collections::BTreeMap;

use packmat_codecs::trellis::MOST_COLS;
use packmat_tensor::{DType, Harm, Misfit, PackReport, Packed, Widened, counted};

use super::Calibration;
use crate::Interface;

pub(super) fn about(
    packed: &PackReport,
    calibration: &Calibration,
    interface: Interface,
) -> Vec<String> {
    let tensors = &packed.tensors;
    let on_calibration = match calibration {
        Calibration::Given => [uncalibrated(packed), unmeasured(packed)],
        Calibration::Own(_) => [uncalibrated(packed), None],
        Calibration::Missing => [without_calibration(tensors, interface), None],
        Calibration::Impossible => [None, None],
    };
    let for_all = [
        trellis_misfits(tensors, interface),
        block_misfits(tensors),
        widened(tensors, interface),
        wide(tensors, interface),
        spared(tensors, interface),
        requantized(tensors),
    ];
    let for_each =
        tensors.iter().flat_map(|tensor| [clipped(tensor), wiped_out(tensor, interface)]);
    on_calibration.into_iter().chain(for_all).chain(for_each).flatten().collect()
}

fn uncalibrated(packed: &PackReport) -> Option<String> {
    let first = packed.uncalibrated.first()?;
    let is_other =
        |tensor: &Packed| is_new_trellis(tensor) || matches!(tensor.dtype, DType::Ggml(_));
    let kind = if packed.tensors.iter().any(is_other) { "compressed" } else { "nuq" };
    Some(format!(
        "the calibration lacks {}, such as {first:?}",
        counted(packed.uncalibrated.len(), &format!("{kind} tensor"))
    ))
}

fn unmeasured(packed: &PackReport) -> Option<String> {
    let first = packed.unmeasured.first()?;
    Some(format!(
        "the calibration has no sensitivity for {}, such as {first:?}, so their widths are a guess; \
         `packmat-llm calibrate` measures those",
        counted(packed.unmeasured.len(), "tensor")
    ))
}

fn is_new_trellis(tensor: &Packed) -> bool {
    matches!(tensor.dtype, DType::Trellis(_)) && tensor.distortion.is_some()
}

fn without_calibration(tensors: &[Packed], interface: Interface) -> Option<String> {
    let option = interface.option("calibration");
    let advice = || {
        format!(
            "without the statistics of {option}, the trellis codecs harm a model several times as much"
        )
    };
    tensors.iter().any(is_new_trellis).then(advice)
}

fn block_misfits(tensors: &[Packed]) -> Option<String> {
    let mut by_type = BTreeMap::<String, Vec<&Packed>>::new();
    for tensor in tensors.iter().filter(|tensor| tensor.misfit == Some(Misfit::PartialBlocks)) {
        by_type.entry(tensor.dtype.to_string()).or_default().push(tensor);
    }
    let describe = |(dtype, tensors): (&String, &Vec<&Packed>)| {
        let source = &tensors[0].source;
        let [_, cols] = source.shape().rows_and_cols();
        format!(
            "{dtype} for {}, such as {:?} with rows of {cols}",
            counted(tensors.len(), "tensor"),
            source.name()
        )
    };
    let kinds: Vec<String> = by_type.iter().map(describe).collect();
    (!kinds.is_empty()).then(|| {
        format!(
            "rows that are not whole blocks of their type get the nearest one that holds them: {}",
            kinds.join("; ")
        )
    })
}

fn trellis_misfits(tensors: &[Packed], interface: Interface) -> Option<String> {
    let misfits: Vec<&Packed> = tensors
        .iter()
        .filter(|tensor| matches!(tensor.misfit, Some(Misfit::Padding | Misfit::LongRows)))
        .collect();
    let Packed { source, dtype, misfit, .. } = misfits.first()?;
    let cause = if *misfit == Some(Misfit::LongRows) {
        format!("its rows have more than {MOST_COLS} values")
    } else {
        format!(
            "padding would add more than a tenth; {} overrides that",
            interface.option("tensor")
        )
    };
    Some(format!(
        "the trellis codecs do not suit the shape of {}; for example, {:?} {} gets {dtype}, because \
         {cause}",
        counted(misfits.len(), "tensor"),
        source.name(),
        source.shape()
    ))
}

fn widened(tensors: &[Packed], interface: Interface) -> Option<String> {
    let mut by_cause = BTreeMap::<_, Vec<&str>>::new();
    for tensor in tensors {
        if let Some(Widened { from, harm, .. }) = tensor.widened {
            let cause = (harm, from.to_string(), tensor.dtype.to_string());
            by_cause.entry(cause).or_default().push(tensor.source.name());
        }
    }
    let describe = |((harm, from, to), names): (&(Harm, String, String), &Vec<&str>)| {
        format!("{to} for {}, of which {from} {harm}", first_and_more(names))
    };
    let causes: Vec<String> = by_cause.iter().map(describe).collect();
    (!causes.is_empty()).then(|| {
        format!(
            "given the smallest type that holds them, unless {} names another: {}",
            interface.option("tensor"),
            causes.join("; ")
        )
    })
}

fn first_and_more(names: &[&str]) -> String {
    match names.len() - 1 {
        0 => format!("{:?}", names[0]),
        more => format!("{:?} and {more} more", names[0]),
    }
}

fn wide(tensors: &[Packed], interface: Interface) -> Option<String> {
    let is_wide = |tensor: &&Packed| tensor.dtype == DType::F64 && tensor.source.shape().len() >= 2;
    let name = tensors.iter().find(is_wide)?.source.name();
    Some(format!(
        "f64 matrices are kept exactly; to compress one, pack with {}",
        interface.codec_for(name, "i8")
    ))
}

fn spared(tensors: &[Packed], interface: Interface) -> Option<String> {
    let mut by_kind = BTreeMap::<_, Vec<&str>>::new();
    for tensor in tensors {
        if let Some(kind) = tensor.spared {
            by_kind.entry(kind).or_default().push(tensor.source.name());
        }
    }
    let describe = |(kind, names): (&_, &Vec<&str>)| format!("{} ({kind})", first_and_more(names));
    let kinds: Vec<String> = by_kind.iter().map(describe).collect();
    (!kinds.is_empty()).then(|| {
        format!(
            "not taken for weight matrices, and kept unless {} names them: {}",
            interface.option("tensor"),
            kinds.join(", ")
        )
    })
}

fn requantized(tensors: &[Packed]) -> Option<String> {
    let again: Vec<&Packed> = tensors.iter().filter(|tensor| tensor.is_requantized()).collect();
    let Packed { source, dtype, .. } = again.first()?;
    Some(format!(
        "requantized {} that had been compressed already, such as {:?} from {} to {dtype}; the errors \
         add up and the SNR shows only the second, so pack the original if you have it",
        counted(again.len(), "tensor"),
        source.name(),
        source.dtype()
    ))
}

fn clipped(tensor: &Packed) -> Option<String> {
    (tensor.clipped > 0).then(|| {
        format!(
            "clipped {} of {:?} to the range of {}; give it more exponent bits",
            counted(tensor.clipped, "weight"),
            tensor.source.name(),
            tensor.dtype
        )
    })
}

fn wiped_out(tensor: &Packed, interface: Interface) -> Option<String> {
    let distortion = tensor.distortion.filter(|_| tensor.is_wiped_out())?;
    let name = tensor.source.name();
    Some(format!(
        "{name:?} is wiped out: {} cannot hold {:.0}% of its values beside its largest; without {} it would get a wider type",
        tensor.dtype,
        100.0 * distortion.lost() as f64 / distortion.count() as f64,
        interface.option("tensor")
    ))
}
