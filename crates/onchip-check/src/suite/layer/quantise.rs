//! Judges the quantiser, and the way of quantised weights to a device and back.

use onchip::{Device, QuantizedMatrix, QuantizedWeights, Result};

use crate::cases::{QuantiseRecipe, Source};
use crate::reference::layer::{Codes, plain_squared_error};
use crate::suite::judge::Findings;
use crate::suite::placed::Placer;
use crate::tensor::Tensor;

/// Puts codes on the device, and checks that neither the import nor the packing changed one.
pub(super) fn upload(
    device: &Device,
    codes: &Codes,
    source: Source,
    findings: &mut Findings,
) -> Result<QuantizedWeights> {
    let Codes { format, shape: shape @ [n, k], .. } = *codes;
    let matrix = match (source, format.bits()) {
        (Source::Ggml, 8) => QuantizedMatrix::from_q8_0(&codes.ggml_blocks(), n, k),
        (Source::Ggml, _) => QuantizedMatrix::from_q4_0(&codes.ggml_blocks(), n, k),
        (Source::Parts, _) => {
            let Codes { codes, scales, zero_points, multiplier, .. } = codes.clone();
            QuantizedMatrix::from_parts(format, shape, codes, scales, zero_points)?
                .with_multiplier(multiplier)
        }
    }?;
    let weights = QuantizedWeights::new(device, &matrix)?;
    for (what, got) in [("imported", &matrix), ("packed and unpacked", &weights.to_matrix()?)] {
        let got = Codes::of(got);
        let zero_points = [&got, codes].map(|x| x.zero_points.as_deref().unwrap_or_default());
        let faults = [
            mismatch("codes", &got.codes, &codes.codes),
            mismatch("scales", &got.scales, &codes.scales),
            mismatch("zero points", zero_points[0], zero_points[1]),
            mismatch("multiplier", &[got.multiplier], &[codes.multiplier]),
        ];
        findings.faults.extend(faults.into_iter().flatten().map(|fault| format!("{what} {fault}")));
    }
    Ok(weights)
}

/// No group may be worse off than with even steps around 0, nor the matrix than with its format's plain steps.
pub(in crate::suite) fn run(
    placer: Placer<'_>,
    recipe: &QuantiseRecipe,
    w: &Tensor,
    findings: &mut Findings,
) -> Result<()> {
    let (host, format) = (Device::cpu()?, recipe.format);
    let placed =
        Placer { device: &host, arrangement: recipe.arrangement, ..placer }.input("w", w)?;
    let matrix = QuantizedMatrix::quantize(placed.view()?, format)?;
    let codes = Codes::of(&matrix);
    let got = codes.dequantised();
    findings.faults.extend(mismatch("dequantised weights", &matrix.dequantize()?, &got.values));
    upload(placer.device, &codes, Source::Parts, findings)?;

    let groups = |x: &Tensor| -> Vec<Vec<f32>> {
        let rows = x.values.chunks(recipe.shape[1]);
        rows.flat_map(|row| row.chunks(format.group_size())).map(<[f32]>::to_vec).collect()
    };
    let (mut total, mut allowed_total, mut worst) = (0.0, 0.0, None);
    for (index, (got, exact)) in groups(&got).iter().zip(groups(w)).enumerate() {
        let error: f64 =
            got.iter().zip(&exact).map(|(&got, &exact)| f64::from(got - exact).powi(2)).sum();
        // An f16 scale may be off by one part in 2^11, and the weights with it.
        let rounding =
            exact.iter().map(|&weight| f64::from(weight).powi(2)).sum::<f64>().sqrt() / 2048.0;
        let [even, plain] = [false, format.has_zero_point()].map(|zero_point| {
            (plain_squared_error(&exact, format.bits(), zero_point).sqrt() + rounding).powi(2)
        });
        (total, allowed_total) = (total + error, allowed_total + plain);
        if error > even || error.is_nan() {
            worst.get_or_insert(format!(
                "group {index} has a squared error of {error:.3e}, not at most {even:.3e}"
            ));
        }
    }
    findings.faults.extend(worst);
    if total > allowed_total {
        findings
            .faults
            .push(format!("the squared error is {total:.3e}, not at most {allowed_total:.3e}"));
    }
    findings.nearest = (total > 0.0).then(|| ("w", (total / allowed_total).sqrt()));
    Ok(())
}

fn mismatch<T: PartialEq + std::fmt::Display>(
    name: &str,
    got: &[T],
    expected: &[T],
) -> Option<String> {
    if got.len() != expected.len() {
        return Some(format!("{name}: got {} expected {}", got.len(), expected.len()));
    }
    let mut bad = (0..got.len()).filter(|&at| got[at] != expected[at]);
    let at = bad.next()?;
    Some(format!(
        "{name} at position {at} got {} expected {}, {} of {} bad",
        got[at],
        expected[at],
        1 + bad.count(),
        got.len()
    ))
}
