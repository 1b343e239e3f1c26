//! One shape's tensors on a device, and the passes over them.

use onchip::{Attention, AttentionResult, AttentionSpec, Buffer, Device, KvFormat};

use super::data::Data;
use super::pool::Pool;
use super::shape::Shape;
use super::verify::Sample;
use crate::common::Result;
use crate::common::passes::{Backward, Forward, Pass};

/// What is done with a shape.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Forward,
    Backward,
    /// Over a cache in this format, with pages of this size if it has any.
    Decode(KvFormat, Option<usize>),
}

pub struct Workload<'a> {
    pub shape: Shape,
    data: &'a Data,
    q: Buffer,
    keys: Keys,
    /// For the backward pass: the results of the forward one, and the gradient of its output.
    backward: Option<(AttentionResult, Buffer)>,
}

enum Keys {
    Plain(Box<[Buffer; 2]>),
    Cache(Box<Pool>),
}

impl<'a> Workload<'a> {
    pub fn new(device: &Device, shape: Shape, task: Task, data: &'a Data) -> Result<Self> {
        let keys = match task {
            Task::Decode(format, page_size) => {
                Keys::Cache(Box::new(Pool::new(device, shape, format, page_size, data)?))
            }
            _ => {
                let [k, v] = [&data.k, &data.v].map(|noise| noise.upload(device, &shape.kv()));
                Keys::Plain(Box::new([k?, v?]))
            }
        };
        let mut workload =
            Self { shape, data, q: data.q.upload(device, &shape.q())?, keys, backward: None };
        if task == Task::Backward {
            let forward = workload.calls()?[0].run(device)?;
            workload.backward = Some((forward, data.d_out.upload(device, &shape.q())?));
        }
        Ok(workload)
    }

    pub fn spec(&self, device: &Device) -> Result<AttentionSpec> {
        let call = self.calls()?[0];
        Ok(match &self.backward {
            Some((forward, d_out)) => {
                call.backward(forward.out.view(), forward.lse.view(), d_out.view()).spec(device)
            }
            None => call.spec(device),
        }?)
    }

    /// The passes to take turns at: one for each layer of a pool, and otherwise just one.
    pub fn passes<'b>(&'b self, device: &'b Device) -> Result<Vec<Box<dyn Pass + 'b>>> {
        let d_out = self.backward.as_ref().map(|(_, d_out)| d_out);
        self.calls()?.into_iter().map(|call| self.pass(device, call, d_out)).collect()
    }

    /// The memory of all layers of a pool.
    pub fn pool_bytes(&self) -> usize {
        match &self.keys {
            Keys::Plain(_) => 0,
            Keys::Cache(pool) => pool.bytes(),
        }
    }

    /// What the reference gives.
    pub fn sample(&self) -> Result<Sample> {
        match &self.keys {
            Keys::Plain(_) => Ok(Sample::new(self.shape, self.data, self.backward.is_some())),
            Keys::Cache(pool) => Sample::over_cache(self.shape, self.data, |problem, head| {
                pool.describe(problem, head)
            }),
        }
    }

    pub fn check(&self, device: &Device, sample: &Sample) -> Result<()> {
        let mut d_out = None;
        if let Some((forward, _)) = &self.backward {
            sample.check(&[("out", &forward.out), ("lse", &forward.lse)])?;
            d_out = Some(sample.d_out(device, &self.data.d_out)?);
        }
        let mut pass = self.pass(device, self.calls()?[0], d_out.as_ref())?;
        pass.run()?;
        sample.check(&pass.results())
    }

    fn calls(&self) -> Result<Vec<Attention<'_>>> {
        match &self.keys {
            Keys::Plain(kv) => {
                let call = Attention::new(self.q.view(), kv[0].view(), kv[1].view());
                Ok(vec![self.shape.options.apply(call)])
            }
            Keys::Cache(pool) => pool.calls(self.q.view()),
        }
    }

    fn pass<'b>(
        &'b self,
        device: &'b Device,
        call: Attention<'b>,
        d_out: Option<&'b Buffer>,
    ) -> Result<Box<dyn Pass + 'b>> {
        let (Some((forward, _)), Some(d_out), Keys::Plain(kv)) =
            (&self.backward, d_out, &self.keys)
        else {
            return Ok(Box::new(Forward::new(device, call, self.shape.dtype)?));
        };
        let call = call.backward(forward.out.view(), forward.lse.view(), d_out.view());
        Ok(Box::new(Backward::new(device, call, [&self.q, &kv[0], &kv[1]], [None; 2], None)?))
    }
}
