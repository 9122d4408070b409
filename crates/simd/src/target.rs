//! Choosing an instruction set at run time.

use std::str::FromStr;
use std::sync::LazyLock;
use std::{env, fmt};

use crate::{Core, Simd};

/// Work that is written once for all targets.
pub trait Kernel {
    /// What the work returns.
    type Output;

    /// The optional instructions that the work gains from.
    #[doc(hidden)]
    const EXTRAS: Extras = Extras::BYTE_TABLES;

    /// Does the work. Mark this `#[inline(always)]`, or it loses the target's features.
    fn run<S: Simd>(self, s: S) -> Self::Output;
}

/// A set of the kinds of instruction that some targets add to a plainer one.
///
/// A target hands the plainer one every kernel that has no use for what it adds. So such a kernel
/// is compiled once for both, which saves much of the build. Its `S` is then the plainer target,
/// so a kernel that prepares operands for another must ask the [`Target`] what that one needs.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Extras(u8);

impl Extras {
    /// The empty set.
    pub const NOTHING: Self = Self(0);
    /// Bytes are looked up and shuffled across a whole vector, as `avx512vbmi` can.
    pub const BYTE_TABLES: Self = Self(1);
    /// Integers are multiplied and added up, as `avx512vnni`, `avxvnni` and `neondot` can.
    pub const DOT_PRODUCTS: Self = Self(2);
    /// Those, and small matrices of bytes are multiplied, as `neoni8mm` can.
    pub const BYTE_MATRICES: Self = Self(4).and(Self::DOT_PRODUCTS);

    /// Whether work that gains from these gains from `other`.
    pub const fn include(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The extras for work that has both parts.
    #[must_use]
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// An instruction set that this CPU is known to have.
///
/// Its name is `scalar`, `sse4`, `avx2`, `avxvnni`, `avx512`, `avx512vnni`, `avx512vbmi`, `neon`, `neondot`,
/// `neoni8mm` or `wasm128`.
///
/// ```
/// use packmat_simd::Target;
///
/// let scalar: Target = "scalar".parse()?;
/// assert_eq!(Target::supported().last(), Some(scalar));
/// assert!(Target::default().lanes() >= scalar.lanes());
/// # Ok::<(), packmat_simd::TargetError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target(Token);

macro_rules! targets {
    ($($(#[$arch:meta])? $variant:ident($token:ty) = $name:literal,)+) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        enum Token {
            $($(#[$arch])? $variant($token),)+
        }

        const NAMES: &[&str] = &[$($name),+];

        impl Target {
            /// The targets that this CPU runs and the build has, best first. The last is `scalar`.
            pub fn supported() -> impl Iterator<Item = Self> + Clone {
                [$($(#[$arch])? <$token>::detect().filter(|_| const { is_built($name) }).map(Token::$variant),)+]
                    .into_iter().flatten().map(Self)
            }

            /// The name that [`FromStr`] and `PACKMAT_TARGET` accept.
            pub fn name(self) -> &'static str {
                match self.0 {
                    $($(#[$arch])? Token::$variant(_) => $name,)+
                }
            }

            /// The number of f32 values in one vector.
            pub fn lanes(self) -> usize {
                match self.0 {
                    $($(#[$arch])? Token::$variant(_) => <$token>::LANES,)+
                }
            }

            /// The number of vector registers.
            #[doc(hidden)]
            pub fn registers(self) -> usize {
                match self.0 {
                    $($(#[$arch])? Token::$variant(_) => <$token>::REGISTERS,)+
                }
            }

            /// See [`Simd::PAIRS_BYTES`].
            #[doc(hidden)]
            pub fn pairs_bytes(self) -> bool {
                match self.0 {
                    $($(#[$arch])? Token::$variant(_) => <$token>::PAIRS_BYTES,)+
                }
            }

            /// See [`Simd::IS_FALLBACK`].
            #[doc(hidden)]
            pub fn is_fallback(self) -> bool {
                match self.0 {
                    $($(#[$arch])? Token::$variant(_) => <$token>::IS_FALLBACK,)+
                }
            }

            /// Runs `kernel`, compiled for this target.
            #[inline]
            pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
                match self.0 {
                    $($(#[$arch])? Token::$variant(token) => if const { is_built($name) } {
                        token.run(kernel)
                    } else {
                        unreachable!("no target is made that is not built")
                    },)+
                }
            }
        }
    };
}

targets! {
    #[cfg(target_arch = "x86_64")] Avx512Vbmi(crate::avx512::Avx512<true, true>) = "avx512vbmi",
    #[cfg(target_arch = "x86_64")] Avx512Vnni(crate::avx512::Avx512<true, false>) = "avx512vnni",
    #[cfg(target_arch = "x86_64")] Avx512(crate::avx512::Avx512<false, false>) = "avx512",
    #[cfg(target_arch = "x86_64")] AvxVnni(crate::avx2::Avx2<true>) = "avxvnni",
    #[cfg(target_arch = "x86_64")] Avx2(crate::avx2::Avx2<false>) = "avx2",
    #[cfg(target_arch = "x86_64")] Sse4(crate::sse4::Sse4) = "sse4",
    #[cfg(target_arch = "aarch64")] NeonI8mm(crate::neon::Neon<true, true>) = "neoni8mm",
    #[cfg(target_arch = "aarch64")] NeonDot(crate::neon::Neon<true, false>) = "neondot",
    #[cfg(target_arch = "aarch64")] Neon(crate::neon::Neon<false, false>) = "neon",
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))] Wasm128(crate::wasm128::Wasm128) = "wasm128",
    Scalar(crate::scalar::Scalar) = "scalar",
}

/// Each kernel is compiled once for each target, so a build that leaves some out is much shorter.
const fn is_built(name: &str) -> bool {
    match option_env!("PACKMAT_BUILD_UP_TO") {
        Some(highest) if !highest.is_empty() => rank(name) >= rank(highest),
        _ => true,
    }
}

const fn rank(name: &str) -> usize {
    let mut rank = 0;
    while !NAMES[rank].eq_ignore_ascii_case(name) {
        rank += 1;
        assert!(rank < NAMES.len(), "PACKMAT_BUILD_UP_TO is not the name of a target");
    }
    rank
}

impl Target {
    /// The target that the environment variable `PACKMAT_TARGET` names, or else the best one.
    ///
    /// # Errors
    ///
    /// It fails if no target has that name, or if this CPU cannot run it.
    pub fn from_env() -> Result<Self, TargetError> {
        match env::var_os("PACKMAT_TARGET") {
            Some(name) if !name.is_empty() => name.to_string_lossy().parse(),
            _ => Ok(Self::best()),
        }
    }

    /// Whether it has instructions that convert to f16.
    #[doc(hidden)]
    pub fn converts_f16(self) -> bool {
        self.lanes() >= if cfg!(target_arch = "aarch64") { 4 } else { 8 }
    }

    /// The target for a kernel that loses on a core that runs 512 bits as two halves, as Zen 4 does.
    #[doc(hidden)]
    #[must_use]
    pub fn without_split_vectors(self) -> Self {
        if Core::detect() == Core::Zen3Or4 { self.at_most_256_bits() } else { self }
    }

    /// The target for a kernel that was measured to be faster on 256 bits than on 512: `avx2` in
    /// place of AVX-512, and otherwise this one.
    #[doc(hidden)]
    #[must_use]
    pub fn at_most_256_bits(self) -> Self {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Vbmi(_) | Token::Avx512Vnni(_) | Token::Avx512(_) => {
                crate::avx2::Avx2::<false>::detect().map_or(self, |avx2| Self(Token::Avx2(avx2)))
            }
            _ => self,
        }
    }

    fn best() -> Self {
        Self::supported().next().unwrap_or(Self(Token::Scalar(crate::scalar::Scalar)))
    }
}

impl Default for Target {
    /// [`Target::from_env`], asked once, or the best target if that fails. A program that wants
    /// to report a bad `PACKMAT_TARGET` calls `from_env` when it starts.
    fn default() -> Self {
        static CHOSEN: LazyLock<Target> =
            LazyLock::new(|| Target::from_env().unwrap_or_else(|_| Target::best()));
        *CHOSEN
    }
}

impl FromStr for Target {
    type Err = TargetError;

    fn from_str(name: &str) -> Result<Self, TargetError> {
        Self::supported().find(|target| target.name() == name).ok_or_else(|| {
            let name = name.to_owned();
            if NAMES.contains(&name.as_str()) {
                TargetError::Unsupported(name)
            } else {
                TargetError::Unknown(name)
            }
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Why a name gives no [`Target`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TargetError {
    /// No target has this name.
    #[error("unknown target {0:?}; this CPU runs {names}", names = supported_names())]
    Unknown(String),
    /// The CPU lacks the instructions.
    #[error("this CPU cannot run the target {0}, or the build lacks it; it runs {names}", names = supported_names())]
    Unsupported(String),
}

fn supported_names() -> String {
    Target::supported().map(Target::name).collect::<Vec<_>>().join(", ")
}
