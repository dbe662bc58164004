//! From the memory that a job may use to what its live tensors may take.

use oomless_diagnose::Bytes;

use crate::profile::Profile;

/// The most that a CUDA context and torch's CUDA libraries are expected to take.
const CONTEXT: Bytes = Bytes::mib(1024);

/// How PyTorch's CUDA allocator is set up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Allocator {
    #[default]
    Default,
    /// `expandable_segments:True`
    Expandable,
}

impl Allocator {
    /// From the text of `PYTORCH_CUDA_ALLOC_CONF`, in which the last mention wins.
    pub fn from_settings(settings: &str) -> Self {
        let settings = settings.replace(' ', "");
        let value = |name| settings.rsplit(',').find_map(|setting| setting.strip_prefix(name));
        match (value("expandable_segments:"), value("backend:")) {
            (Some("True"), None | Some("native")) => Self::Expandable,
            _ => Self::Default,
        }
    }
}

/// The memory that PyTorch's allocator may reserve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub bytes: u64,
    pub allocator: Allocator,
}

impl Budget {
    pub fn new(bytes: u64, allocator: Allocator) -> Self {
        Self { bytes, allocator }
    }

    /// For a card that cannot be asked: its total, less an allowance for the CUDA context.
    pub fn of_card(total: u64, allocator: Allocator) -> Self {
        Self::new(total - CONTEXT.0.min(total / 8), allocator)
    }

    /// What live tensors may take, which is what a profile predicts. The rest is for fragmentation.
    pub fn live(self, _profile: &Profile) -> u64 {
        match self.allocator {
            Allocator::Default => self.bytes / 100 * 75,
            Allocator::Expandable => self.bytes / 100 * 99,
        }
    }
}
