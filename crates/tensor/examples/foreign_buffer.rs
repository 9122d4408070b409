//! A tensor over memory that another library owns, without a copy.

use packmat_tensor::{DType, Storage, Tensor};

/// Stands for a buffer of another library: a message with a header before its values.
struct Message {
    words: Box<[u32]>,
    header_words: usize,
}

impl Storage for Message {
    fn bytes(&self) -> &[u8] {
        self.words[self.header_words..].bytes()
    }
}

fn main() -> Result<(), packmat_tensor::Error> {
    let message =
        Message { words: [0xCAFE, 1.5f32.to_bits(), 2.5f32.to_bits()].into(), header_words: 1 };
    let tensor = Tensor::new(DType::F32, [2], message)?;
    println!("{:?}", tensor.values::<f32>()?);

    // A part of the shared bytes keeps the message alive.
    let last = tensor.into_shared().into_storage().slice(4..8).expect("two values take 8 bytes");
    println!("{:?}", Tensor::new(DType::F32, [], last)?.values::<f32>()?);
    Ok(())
}
