//! The peers' best types on a whole model: what they decode to, and how fast they multiply.
//!
//! Most of those types need rows of a multiple of 256 weights. Shorter rows are joined, or a small
//! model could not use them at all. Embeddings get 8 bits from every contender.

mod decoded;
mod outputs;
mod speed;

pub use decoded::write_decoded;
pub use outputs::compare_outputs;
use packmat_tensor::Entry;
pub use speed::race;

use crate::ggml::{Kind, Layout};
use crate::shim::Fork::{self, Ik, Llama};

/// A type, under the library that brought it.
#[derive(Clone, Copy)]
struct Peer {
    kind: Kind,
    /// ik_llama.cpp's variant with interleaved rows.
    interleaved: Option<&'static str>,
}

const fn peer(fork: Fork, name: &'static str, interleaved: Option<&'static str>) -> Peer {
    Peer { kind: Kind { fork, name }, interleaved }
}

const EMBEDDING: Peer = peer(Llama, "Q8_0", Some("Q8_0_R8"));

const PEERS: [Peer; 15] = [
    EMBEDDING,
    peer(Llama, "Q5_K", Some("Q5_K_R4")),
    peer(Ik, "IQ5_KS", Some("IQ5_KS_R4")),
    peer(Llama, "Q4_0", Some("Q4_0_R8")),
    peer(Llama, "Q4_K", Some("Q4_K_R4")),
    peer(Ik, "IQ4_K", Some("IQ4_K_R4")),
    peer(Llama, "IQ4_XS", Some("IQ4_XS_R8")),
    peer(Ik, "IQ4_KS", Some("IQ4_KS_R4")),
    peer(Ik, "IQ4_KT", None),
    peer(Llama, "Q3_K", Some("Q3_K_R4")),
    peer(Ik, "IQ3_KS", None),
    peer(Ik, "IQ3_KT", None),
    peer(Ik, "IQ2_KL", None),
    peer(Llama, "Q2_K", Some("Q2_K_R4")),
    peer(Ik, "IQ2_KT", None),
];

/// Types that packmat writes, and that are not raced on the whole model.
const FURTHER_TYPES: [Peer; 3] =
    [peer(Llama, "Q6_K", None), peer(Llama, "Q5_0", None), peer(Llama, "IQ4_NL", None)];

fn peer_called(name: &str) -> Peer {
    PEERS
        .into_iter()
        .chain(FURTHER_TYPES)
        .find(|peer| peer.kind.name == name)
        .expect("a known type")
}

impl Peer {
    /// Every way in which either library multiplies this type.
    fn layouts(self) -> Vec<Layout> {
        let name = self.kind.name;
        let mut layouts = vec![Layout::stored(Ik, name)];
        layouts.extend(self.interleaved.map(|name| Layout::stored(Ik, name)));
        if self.kind.fork == Llama {
            layouts.extend([Layout::stored(Llama, name), Layout::repacked(name)]);
        }
        layouts
    }

    /// The shape of a matrix with as few rows joined as give whole blocks.
    fn joined(self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        let block = self.kind.block_length();
        let together = (1..).find(|together| (together * cols).is_multiple_of(block)).unwrap();
        assert!(rows.is_multiple_of(together), "{rows}×{cols} does not suit {}", self.kind.name);
        [rows / together, cols * together]
    }
}

fn is_matrix(entry: &Entry) -> bool {
    entry.shape().len() == 2
}

fn is_embedding(entry: &Entry) -> bool {
    ["model.embed_tokens.weight", "lm_head.weight"].contains(&entry.name())
}
