//! Telling CPUs apart that run the same instructions at different speeds.

use std::sync::LazyLock;

/// A design of core for which a kernel has measured another choice to be better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Core {
    /// AMD's family 19h. Zen 4 runs a 512-bit instruction as two halves.
    Zen3Or4,
    /// AMD's family 1Ah.
    Zen5,
    /// Any other.
    Other,
}

impl Core {
    /// This CPU's.
    pub fn detect() -> Self {
        static CORE: LazyLock<Core> = LazyLock::new(ask_the_cpu);
        *CORE
    }
}

#[cfg(target_arch = "x86_64")]
fn ask_the_cpu() -> Core {
    #[allow(unused_unsafe, reason = "the intrinsic is safe in newer versions of Rust")]
    // SAFETY: every x86-64 CPU has the instruction, and these two leaves.
    let [vendor, version] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
    let is_amd = vendor.ebx.to_le_bytes() == *b"Auth";
    let family = (version.eax >> 8 & 0xF) + (version.eax >> 20 & 0xFF);
    match family {
        0x19 if is_amd => Core::Zen3Or4,
        0x1A if is_amd => Core::Zen5,
        _ => Core::Other,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn ask_the_cpu() -> Core {
    Core::Other
}
