//! A batch too large for the reference, whose answers follow from each query having one key.

use onchip::{Attention, Buffer, Device, Result, bf16};

use super::judge::Findings;
use crate::random::Random;

const SHAPE: [usize; 4] = [8300, 1, 16, 128];

/// The one weight is 1 whatever the score, so `out = v`, `d_v = d_out`, and q and k have no gradient.
pub(super) fn run(device: &Device, backward: bool, findings: &mut Findings) -> Result<()> {
    let count = SHAPE.iter().product();
    // Its length is prime, so that no wrapped offset lands on equal data.
    let mut random = Random::new(8300);
    let period: Vec<_> = (0..65_521).map(|_| bf16::from_f32(random.number())).collect();
    let data = |start| period.iter().copied().cycle().skip(start).take(count).collect::<Vec<_>>();
    let (v_data, d_out_data) = (data(0), data(1000));
    let v = Buffer::from_slice(device, &v_data, &SHAPE)?;
    let d_out = Buffer::from_slice(device, &d_out_data, &SHAPE)?;

    let call = Attention::new(d_out.view(), v.view(), v.view());
    let forward = call.run(device)?;
    findings.kernel = forward.report.kernel().into();
    findings.faults.extend(mismatch("out", &forward.out, |at| v_data[at])?);
    if backward {
        let gradients =
            call.backward(forward.out.view(), forward.lse.view(), d_out.view()).run(device)?;
        findings.kernel = gradients.report.kernel().into();
        findings.faults.extend(mismatch("d_v", &gradients.d_v, |at| d_out_data[at])?);
        findings.faults.extend(mismatch("d_q", &gradients.d_q, |_| bf16::ZERO)?);
        findings.faults.extend(mismatch("d_k", &gradients.d_k, |_| bf16::ZERO)?);
    }
    Ok(())
}

fn mismatch(name: &str, got: &Buffer, expected: impl Fn(usize) -> bf16) -> Result<Option<String>> {
    /// Room for f32 sums that cancel, and less than one step of bf16 for most values.
    const TOLERANCE: f32 = 1e-3;
    let got = got.to_vec::<bf16>()?;
    let near = |at: usize| (got[at].to_f32() - expected(at).to_f32()).abs() <= TOLERANCE;
    let mut bad = (0..got.len()).filter(|&at| !near(at));
    Ok(bad.next().map(|at| {
        format!(
            "{name} at position {at} got {} expected {}, {} of {} bad",
            got[at],
            expected(at),
            1 + bad.count(),
            got.len()
        )
    }))
}
