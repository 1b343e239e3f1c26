//! Checks a call that is too large for the reference, on a sample of its rows.
//!
//! The sample is some queries of the first and the last KV head. With `d_out` zero everywhere else, those
//! queries alone make the gradients of that head's keys and values, so all of these are checked.

use onchip::{Buffer, DType, Device};
use onchip_check::{Expected, Problem, Tensor};
use rayon::prelude::*;

use super::data::{Data, Noise};
use super::sampled::spread;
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
        let heads = sampled_heads(&shape);
        Self {
            shape,
            parts: heads.into_iter().map(|head| Part::new(&shape, data, head, backward)).collect(),
        }
    }

    /// The same sample over a paged or quantised cache. `describe` gives a problem the keys of one KV head.
    pub fn over_cache(
        shape: Shape,
        data: &Data,
        describe: impl Fn(&mut Problem, (usize, usize)) -> Result<()>,
    ) -> Result<Self> {
        let Shape { queries, heads, kv_heads, .. } = shape;
        let sampled = |head| {
            // A group's heads become queries of one head, so the reference goes through the keys once.
            let [q_rows, _] = query_rows(&shape, head);
            let q = gather(&shape, &data.q, &q_rows, 1);
            let mut problem = Problem::new(q.clone(), q.clone(), q);
            describe(&mut problem, head)?;
            problem.mask = Some(mask(&shape, heads / kv_heads));
            Ok((q_rows, problem))
        };
        let solved = |(q_rows, problem): (Vec<usize>, Problem)| {
            let lse_row = |row: &usize| {
                (row / heads / queries * heads + row % heads) * queries + row / heads % queries
            };
            let lse_rows = q_rows.iter().map(lse_row).collect();
            Part { q_rows, kv_rows: Vec::new(), lse_rows, expected: Expected::of(&problem) }
        };
        let problems =
            sampled_heads(&shape).into_iter().map(sampled).collect::<Result<Vec<_>>>()?;
        Ok(Self { shape, parts: problems.into_par_iter().map(solved).collect() })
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
        let Shape { keys, heads, kv_heads, options, .. } = *shape;
        let ([q_rows, lse_rows], group) = (query_rows(shape, (batch, kv_head)), heads / kv_heads);
        let kv_rows: Vec<_> =
            (0..keys).map(|key| (batch * keys + key) * kv_heads + kv_head).collect();
        let [k, v] = [&data.k, &data.v].map(|noise| gather(shape, noise, &kv_rows, 1));
        let mut problem = Problem::new(gather(shape, &data.q, &q_rows, group), k, v);
        problem.d_out = backward.then(|| gather(shape, &data.d_out, &q_rows, group));
        (problem.options.scale, problem.options.softcap) = (options.scale, options.softcap);
        problem.mask = Some(mask(shape, 1));
        Self { q_rows, kv_rows, lse_rows, expected: Expected::of(&problem) }
    }
}

/// Each is a batch entry and a KV head.
fn sampled_heads(shape: &Shape) -> Vec<(usize, usize)> {
    let mut heads = vec![(0, 0), (shape.batch - 1, shape.kv_heads - 1)];
    heads.dedup();
    heads
}

fn sampled_queries(shape: &Shape) -> Vec<usize> {
    spread(shape.queries, SAMPLED_QUERIES)
}

/// The sampled rows of `q`, and of `lse`, that read one KV head.
fn query_rows(shape: &Shape, (batch, kv_head): (usize, usize)) -> [Vec<usize>; 2] {
    let Shape { queries, heads, kv_heads, .. } = *shape;
    let (sampled, group) = (sampled_queries(shape), heads / kv_heads);
    let (count, head) = (sampled.len(), |member: usize| kv_head * group + member);
    let rows = |row: &dyn Fn(usize) -> usize| (0..count * group).map(row).collect();
    [
        rows(&|i| (batch * queries + sampled[i / group]) * heads + head(i % group)),
        rows(&|i| (batch * heads + head(i / count)) * queries + sampled[i % count]),
    ]
}

fn gather(shape: &Shape, noise: &Noise, rows: &[usize], heads: usize) -> Tensor {
    let size = shape.head_dim;
    let value = |at| noise.at(rows[at / size] * size + at % size);
    Tensor::from_fn(shape.dtype, &[1, rows.len() / heads, heads, size], value)
}

/// The keys that each sampled query sees, with each row repeated `copies` times.
fn mask(shape: &Shape, copies: usize) -> Tensor {
    let (Shape { queries, keys, options, .. }, sampled) = (*shape, sampled_queries(shape));
    let visible = |at: usize| {
        options.visible_keys(sampled[at / keys / copies], queries, keys).contains(&(at % keys))
    };
    Tensor::from_fn(DType::Bool, &[sampled.len() * copies, keys], |at| visible(at).into())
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
