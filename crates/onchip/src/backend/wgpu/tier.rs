//! What an adapter offers, and the two tiers of kernels that follow from it. Plain data, so that choosing and
//! planning a kernel need no adapter.

use onchip_plan::Target;

use crate::error::{Result, error};
use crate::spec::DeviceOptions;

const TUNED: &str = "tuned";
const BASELINE: &str = "baseline";

/// WebGPU's default limits.
const DEFAULT_WORKGROUP_BYTES: usize = 16 << 10;
const DEFAULT_STORAGE_BUFFERS: usize = 8;
const DEFAULT_THREADS: u32 = 256;

/// A kind of adapter, best first. wgpu tells neither its size nor its speed, so the kind stands in for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    Discrete,
    Integrated,
    Software,
}

impl Class {
    /// The multiply-adds of one submission: under a second at 500 billion a second, or 50 if not discrete.
    pub fn work_limit(self) -> u64 {
        if self == Self::Discrete { 1 << 38 } else { 1 << 35 }
    }

    /// About how many workgroups keep it busy.
    pub fn workgroups(self) -> usize {
        match self {
            Self::Discrete => 2048,
            Self::Integrated => 256,
            Self::Software => 32,
        }
    }
}

/// Cooperative matrices that multiply f16 into f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrices {
    /// 8 or 16, on all three sides.
    pub size: usize,
    pub widest_subgroup: usize,
    /// Metal loads them only from arrays of scalars; Vulkan takes vectors too, which are faster to fill.
    pub scalar_pointers: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub class: Class,
    pub workgroup_bytes: usize,
    pub storage_buffers: usize,
    /// The narrowest and the widest.
    pub subgroups: Option<[usize; 2]>,
    pub f16: bool,
    /// Whether its driver is known to round to the nearest even f16, which WGSL leaves open.
    pub narrows_to_even: bool,
    pub matrices: Option<Matrices>,
}

impl Offer {
    /// Best first.
    pub fn tiers(&self) -> Vec<&'static str> {
        self.subgroups.map(|_| TUNED).into_iter().chain([BASELINE]).collect()
    }

    /// Why it has the tiers that it has.
    pub fn reason(&self) -> String {
        let Some([narrowest, widest]) = self.subgroups else {
            return format!("{BASELINE}, since it has no subgroups");
        };
        let widths = match narrowest == widest {
            true => widest.to_string(),
            false => format!("{narrowest} to {widest}"),
        };
        let matrices = match (self.matrices, self.f16) {
            (Some(Matrices { size, .. }), _) => format!("with {size}x{size} matrices for f16"),
            (None, true) => "without matrices, which it lacks at 8x8 and 16x16".into(),
            (None, false) => "without matrices, since it lacks f16".into(),
        };
        format!("{TUNED}, since it has subgroups (of {widths}); {matrices}")
    }
}

/// All that a shader may rely on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tier {
    pub name: &'static str,
    pub workgroup_bytes: usize,
    pub storage_buffers: usize,
    pub matrices: Option<Matrices>,
    pub narrows_to_even: bool,
    pub memory_reuse: bool,
    /// A CPU has no registers to keep a tile in, and takes minutes to compile its loops written out.
    pub unrolls: bool,
}

impl Tier {
    pub const BASELINE: Self = Self {
        name: BASELINE,
        workgroup_bytes: DEFAULT_WORKGROUP_BYTES,
        storage_buffers: DEFAULT_STORAGE_BUFFERS,
        matrices: None,
        narrows_to_even: false,
        memory_reuse: true,
        unrolls: true,
    };

    pub fn choose(offer: &Offer, options: &DeviceOptions) -> Result<Self> {
        let tiers = offer.tiers();
        let name = options.family.as_deref().unwrap_or(tiers[0]);
        let name = *tiers.iter().find(|&&tier| tier == name).ok_or_else(|| {
            error!(
                Unsupported,
                "this adapter has no kernel family {name:?}; use {}",
                tiers.join(" or ")
            )
        })?;
        let &Offer { workgroup_bytes, storage_buffers, matrices, narrows_to_even, .. } = offer;
        let tier = match name {
            TUNED => Self {
                name,
                workgroup_bytes,
                storage_buffers,
                matrices,
                narrows_to_even,
                ..Self::BASELINE
            },
            _ => Self::BASELINE,
        };
        let limit = options.shared_memory_limit.unwrap_or(usize::MAX);
        Ok(Self {
            workgroup_bytes: tier.workgroup_bytes.min(limit),
            memory_reuse: options.memory_reuse,
            unrolls: offer.class != Class::Software,
            ..tier
        })
    }

    pub fn is_baseline(&self) -> bool {
        self.name == BASELINE
    }

    pub fn target(&self) -> Target {
        Target::custom(format!("wgpu {}", self.name), self.workgroup_bytes as u64)
            .with_max_threads_per_block(DEFAULT_THREADS)
    }
}
