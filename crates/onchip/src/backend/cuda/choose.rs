//! Which kernels a spec gets: a function of the spec, a description of the chip, and any tuning.

use onchip_plan::Target;

use super::pass::{Job, Pass, Request};
use super::{cache, hopper, mma, tuning};
use crate::error::{Result, ensure, error};
use crate::spec::{AttentionSpec, DeviceOptions};
use crate::tensor::DType;

const MAX_FORWARD_HEAD: usize = 576;
const MAX_BACKWARD_HEAD: usize = 256;

struct Family {
    name: &'static str,
    runs_on: fn((u32, u32)) -> bool,
    needs: &'static str,
    passes: fn(&Request<'_>) -> Result<Vec<Pass>>,
}

/// Best first.
const FAMILIES: [Family; 2] = [
    Family {
        name: "hopper",
        runs_on: |chip| chip == (9, 0),
        needs: "sm_90",
        passes: hopper::passes,
    },
    Family {
        name: "mma",
        runs_on: |chip| chip >= (8, 0),
        needs: "sm_80 or later",
        passes: mma_passes,
    },
];

fn mma_passes(request: &Request<'_>) -> Result<Vec<Pass>> {
    let spec = request.spec;
    if cache::suits(spec) || spec.fp8_queries {
        Ok(vec![cache::pass(request, "out")?])
    } else {
        mma::passes(request)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub family: &'static str,
    /// In the order that they run.
    pub passes: Vec<Pass>,
    /// The other families, each with the reason that it lost.
    pub rejected: Vec<(String, String)>,
}

impl Choice {
    pub fn name(&self, spec: &AttentionSpec) -> String {
        let passes: Vec<String> =
            self.passes.iter().map(|pass| format!("{} {}", pass.computes, pass.label)).collect();
        let dtype = if spec.fp8_queries { DType::F8E4M3 } else { spec.dtype };
        format!("{} {dtype} d{} ({})", self.family, spec.head_dim, passes.join("; "))
    }
}

/// The families that a chip can run, best first, narrowed to the one that `options` force.
pub(crate) fn families(target: &Target, options: &DeviceOptions) -> Result<Vec<&'static str>> {
    let chip = target.compute_capability().ok_or_else(|| {
        error!(
            Unsupported,
            "{} is not an NVIDIA card, and only CUDA's kernels are chosen ahead of time; name one such as sm_90, or run on the device and read the call's report",
            target.name()
        )
    })?;
    let usable: Vec<_> =
        FAMILIES.iter().filter(|family| (family.runs_on)(chip)).map(|family| family.name).collect();
    ensure!(
        !usable.is_empty(),
        Unsupported,
        "there are no CUDA kernels for {}; they need an NVIDIA card of sm_80 or later",
        target.name()
    );
    let Some(forced) = &options.family else { return Ok(usable) };
    let found = usable.iter().find(|name| *name == forced);
    Ok(vec![found.ok_or_else(|| {
        error!(
            Unsupported,
            "{} has no kernel family {forced:?}; use {}",
            target.name(),
            usable.join(" or ")
        )
    })?])
}

/// The chip under the limits of `options`.
pub(crate) fn limited(target: &Target, options: &DeviceOptions) -> Target {
    let limit = options
        .shared_memory_limit
        .map(|bytes| bytes as u64)
        .filter(|&bytes| bytes < target.bytes_per_block());
    // A multiprocessor shrinks with its block, so that the plans are those of a smaller card.
    limit.map_or_else(
        || target.clone(),
        |bytes| {
            target.clone().with_bytes_per_block(bytes).with_multiprocessor(
                bytes + target.reserved_bytes(),
                16,
                1536,
            )
        },
    )
}

pub(crate) fn choose(
    spec: &AttentionSpec,
    target: &Target,
    options: &DeviceOptions,
    explain: bool,
) -> Result<Choice> {
    let allowed = families(target, options)?;
    let (most, pass) =
        if spec.backward { (MAX_BACKWARD_HEAD, "backward") } else { (MAX_FORWARD_HEAD, "forward") };
    let head = spec.head_dim.max(spec.value_dim);
    ensure!(
        head <= most,
        Unsupported,
        "CUDA's {pass} pass takes head sizes up to {most}, not {head}; use the cpu device"
    );

    let picks = &tuning::picks(spec, target, options);
    let request = Request { spec, target, memory_reuse: options.memory_reuse, picks, explain };
    let needs_cache_kernel =
        cache::suits(spec) && !(hopper::reads_cache(spec) && spec.decode_rows.is_none());
    let (mut winner, mut rejected) = (None, Vec::new());
    for family in &FAMILIES {
        let reason = if !(family.runs_on)(target.compute_capability().unwrap_or_default()) {
            format!("needs {}", family.needs)
        } else if !allowed.contains(&family.name) {
            "another family is forced".into()
        } else if winner.is_some() {
            "ranks lower".into()
        } else if needs_cache_kernel && allowed.last() != Some(&family.name) {
            "has no kernel for this cache or for so few queries".into()
        } else {
            match (family.passes)(&request) {
                Ok(passes) => {
                    winner = Some((family.name, passes));
                    continue;
                }
                Err(refusal) if allowed.last() == Some(&family.name) => return Err(refusal),
                Err(refusal) => refusal.to_string(),
            }
        };
        rejected.push((family.name.to_owned(), reason));
    }
    let (family, mut passes) =
        winner.ok_or_else(|| error!(Unsupported, "no kernel family serves this call"))?;
    if passes.iter().any(|pass| pass.job == Job::HopperOverCache) && allowed.contains(&"mma") {
        passes.push(cache::pass(&request, "out, for few tokens")?);
    }
    if spec.backward && spec.bias.is_some() {
        passes.push(mma::bias_gradient(&request)?);
    }
    for Pass { computes, label, .. } in &passes {
        if let Some(pick) = options.picks.get(*computes).filter(|pick| *pick != label) {
            return Err(error!(
                Unsupported,
                "no kernel {pick:?} for {computes} fits this call on {}; cuda::explain lists the choices",
                target.name()
            ));
        }
    }
    Ok(Choice { family, passes, rejected })
}
