//! A LoRA adapter for SmolLM2-135M, as a GGUF file.

const RANK: u64 = 8;
const LAYERS: usize = 30;
/// Each adapted matrix, with its inputs and its outputs.
const MATRICES: [(&str, u64, u64); 3] =
    [("attn_q", 576, 576), ("attn_v", 576, 192), ("ffn_up", 576, 1536)];
const SETTINGS: [[&str; 2]; 3] =
    [["general.architecture", "llama"], ["general.type", "adapter"], ["adapter.type", "lora"]];
const STRING_TYPE: u32 = 8;
const F32_TYPE: u32 = 0;
const ALIGNMENT: usize = 32;

/// Its weights are arbitrary, and large enough to change what the model says.
pub(super) fn for_smollm2() -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let tensors = Vec::from_iter((0..LAYERS).flat_map(|layer| {
        MATRICES.into_iter().flat_map(move |(matrix, inputs, outputs)| {
            [("a", [inputs, RANK]), ("b", [RANK, outputs])]
                .map(|(half, shape)| (format!("blk.{layer}.{matrix}.weight.lora_{half}"), shape))
        })
    }));

    let mut file = b"GGUF\x03\0\0\0".to_vec();
    file.extend([tensors.len(), SETTINGS.len()].map(|count| (count as u64).to_le_bytes()).concat());
    for [key, value] in SETTINGS {
        file.extend([text(key), STRING_TYPE.to_le_bytes().into(), text(value)].concat());
    }
    let mut values = 0;
    for (name, shape) in tensors {
        file.extend(text(&name));
        file.extend(2u32.to_le_bytes());
        file.extend(shape.map(u64::to_le_bytes).concat());
        file.extend(F32_TYPE.to_le_bytes());
        file.extend((values * size_of::<f32>() as u64).to_le_bytes());
        values += shape[0] * shape[1];
    }
    file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
    let weight = |at: u64| 0.13 * ((at * at % 9973) as f32).sin();
    file.extend((0..values).flat_map(|at| weight(at).to_le_bytes()));
    file
}
