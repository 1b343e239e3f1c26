//! Checks a call that is too large for the reference, on a sample of its rows.
//!
//! The sample is some queries of the first and the last KV head. With `d_out` zero everywhere else, those
//! queries alone make the gradients of that head's keys and values, so all of these are checked.

use onchip::{Buffer, DType, Device};
use onchip_check::{Expected, Problem, Tensor};

use super::data::{Data, Noise};
use super::shape::Shape;
use crate::common::{Error, Result};

const SAMPLED_QUERIES: usize = 40;

/// Rows of the whole tensors, in the order of a small problem that holds only them.
struct Part {
    q_rows: Vec<usize>,
    kv_rows: Vec<usize>,
    lse_rows: Vec<usize>,
    expected: Expected,
}

pub struct Sample {
    shape: Shape,
    parts: Vec<Part>,
}

impl Sample {
    pub fn new(shape: Shape, data: &Data, backward: bool) -> Self {
        let mut heads = vec![(0, 0), (shape.batch - 1, shape.kv_heads - 1)];
        heads.dedup();
        Self {
            shape,
            parts: heads.into_iter().map(|head| Part::new(&shape, data, head, backward)).collect(),
        }
    }

    /// A gradient of the output that is zero outside the sample.
    pub fn d_out(&self, device: &Device, noise: &Noise) -> Result<Buffer> {
        let (mut d_out, width) =
            (Buffer::zeros(device, self.shape.dtype, &self.shape.q())?, self.shape.head_dim);
        for row in self.parts.iter().flat_map(|part| &part.q_rows) {
            noise.write(&mut d_out, row * width, width)?;
        }
        Ok(d_out)
    }

    pub fn check(&self, results: &[(&str, &Buffer)]) -> Result<()> {
        let host = Device::cpu()?;
        for &(name, buffer) in results {
            let (bytes, size) = (buffer.to_bytes()?, buffer.dtype().bits() / 8);
            for part in &self.parts {
                let (rows, width) = match name {
                    "lse" => (&part.lse_rows, size),
                    "d_k" | "d_v" => (&part.kv_rows, size * self.shape.head_dim),
                    _ => (&part.q_rows, size * self.shape.head_dim),
                };
                let picked = rows
                    .iter()
                    .map(|row| &bytes[row * width..][..width])
                    .collect::<Vec<_>>()
                    .concat();
                let got =
                    Buffer::from_bytes(&host, &picked, buffer.dtype(), &[picked.len() / size])?;
                let expected = part.expected.tensor(name).expect("the reference has every result");
                let comparison = expected.compare(&got.to_f32()?);
                if !comparison.passed() {
                    return Err(Error::failed(format!(
                        "{} gave a wrong result, so it was not timed (sampled {comparison}); run `onchip check`",
                        self.shape
                    )));
                }
            }
        }
        Ok(())
    }
}

impl Part {
    fn new(shape: &Shape, data: &Data, (batch, kv_head): (usize, usize), backward: bool) -> Self {
        let Shape { dtype, queries, keys, heads, kv_heads, head_dim, options, .. } = *shape;
        let (count, group) = (queries.min(SAMPLED_QUERIES), heads / kv_heads);
        let query = |index: usize| index * (queries - 1) / (count - 1).max(1);
        let head = |member: usize| kv_head * group + member;
        let rows = |row: &dyn Fn(usize) -> usize| (0..count * group).map(row).collect::<Vec<_>>();
        let q_rows = rows(&|i| (batch * queries + query(i / group)) * heads + head(i % group));
        let lse_rows = rows(&|i| (batch * heads + head(i / count)) * queries + query(i % count));
        let kv_rows: Vec<_> =
            (0..keys).map(|key| (batch * keys + key) * kv_heads + kv_head).collect();

        let gather = |noise: &Noise, rows: &[usize], heads: usize| {
            let value = |at| noise.at(rows[at / head_dim] * head_dim + at % head_dim);
            Tensor::from_fn(dtype, &[1, rows.len() / heads, heads, head_dim], value)
        };
        let [k, v] = [&data.k, &data.v].map(|noise| gather(noise, &kv_rows, 1));
        let mut problem = Problem::new(gather(&data.q, &q_rows, group), k, v);
        problem.d_out = backward.then(|| gather(&data.d_out, &q_rows, group));
        (problem.options.scale, problem.options.softcap) = (options.scale, options.softcap);
        let visible = |at: usize| {
            options.visible_keys(query(at / keys), queries, keys).contains(&(at % keys))
        };
        problem.mask = Some(Tensor::from_fn(DType::Bool, &[count, keys], |at| visible(at).into()));
        Self { q_rows, kv_rows, lse_rows, expected: Expected::of(&problem) }
    }
}

#[cfg(test)]
mod tests {
    use onchip::Attention;
    use onchip_check::Options;

    use super::*;

    #[test]
    fn a_call_with_the_wrong_mask_is_not_timed() {
        let (device, dtype, mut options) =
            (Device::cpu().unwrap(), DType::BF16, Options::default());
        options.causal = true;
        let shape = Shape {
            dtype,
            batch: 2,
            queries: 70,
            keys: 90,
            heads: 4,
            kv_heads: 2,
            head_dim: 16,
            options,
        };
        let data = Data::new(dtype).unwrap();
        let q = data.q.upload(&device, &shape.q()).unwrap();
        let [k, v] = [&data.k, &data.v].map(|noise| noise.upload(&device, &shape.kv()).unwrap());
        let passes = |causal| {
            let result =
                Attention::new(q.view(), k.view(), v.view()).causal(causal).run(&device).unwrap();
            Sample::new(shape, &data, false)
                .check(&[("out", &result.out), ("lse", &result.lse)])
                .is_ok()
        };
        assert!(passes(true) && !passes(false));
    }
}
