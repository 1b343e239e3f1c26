//! The cache that owns its pages. The Python half locks it, and orders the streams that use it.

use std::path::PathBuf;

use onchip::KvCacheOptions;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::attention::{Extras, Options, configure};
use crate::device::Device;
use crate::error::Result;
use crate::kv_files::{self, SavedKv};
use crate::raw::Raw;
use crate::report::Report;
use crate::rope::Rope;
use crate::serving::{Modifiers, infer};
use crate::session::Session;

/// Names one sequence of a `KvCache`. It can be compared, and be a dict's key.
#[pyclass(frozen, eq, hash, from_py_object, module = "onchip")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SequenceId(onchip::SequenceId);

#[pymethods]
impl SequenceId {
    fn __repr__(&self) -> String {
        format!("<onchip {}>", self.0)
    }
}

fn ids(batch: &[SequenceId]) -> Vec<onchip::SequenceId> {
    batch.iter().map(|sequence| sequence.0).collect()
}

pub fn shape(
    format: &str,
    [kv_heads, head_dim, value_dim, layers]: [usize; 4],
    max_length: Option<usize>,
) -> Result<KvCacheOptions> {
    let options = KvCacheOptions::new(format.parse()?, kv_heads, head_dim)
        .value_dim(value_dim)
        .layers(layers);
    Ok(max_length.map_or(options, |tokens| options.max_length(tokens)))
}

/// What `onchip.KvCache` holds.
#[pyclass(module = "onchip._native")]
pub struct KvCache(onchip::KvCache);

#[pymethods]
impl KvCache {
    /// `sizes` is the KV heads, head size, value size, layers, page size and pages.
    #[new]
    fn new(
        device: &Bound<'_, Device>,
        format: &str,
        sizes: [usize; 6],
        max_length: Option<usize>,
    ) -> Result<Self> {
        let [kv_heads, head_dim, value_dim, layers, page_size, pages] = sizes;
        let options = shape(format, [kv_heads, head_dim, value_dim, layers], max_length)?
            .page_size(page_size);
        let opened = &device.get().0;
        device.py().detach(|| {
            let cache = onchip::KvCache::new(opened, &options, pages)?;
            // From here on, the memory is ready on every stream.
            opened.synchronize()?;
            Ok(Self(cache))
        })
    }

    fn add_sequence(&mut self) -> SequenceId {
        SequenceId(self.0.add_sequence())
    }

    fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        Ok(SequenceId(self.0.fork(sequence.0)?))
    }

    fn truncate(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        Ok(self.0.truncate(sequence.0, length)?)
    }

    fn free(&mut self, sequence: SequenceId) -> Result<()> {
        Ok(self.0.free(sequence.0)?)
    }

    fn length(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.0.length(sequence.0)?)
    }

    fn reserve(
        &mut self,
        queue: &Bound<'_, PyTuple>,
        batch: Vec<SequenceId>,
        counts: Vec<usize>,
    ) -> Result<()> {
        let device = Session::new(queue)?.device;
        Ok(queue.py().detach(|| self.0.reserve_ragged(&device, &ids(&batch), &counts))?)
    }

    fn write<'py>(
        &mut self,
        queue: &Bound<'py, PyTuple>,
        layer: usize,
        new: (Raw<'py>, Raw<'py>),
        rope: Option<&Bound<'py, Rope>>,
    ) -> Result<()> {
        let mut session = Session::new(queue)?;
        let (k, v) = (session.input("k", &new.0)?, session.input("v", &new.1)?);
        let (device, rope) = (&session.device, rope.map(|rope| &rope.get().0));
        Ok(queue.py().detach(|| self.0.write(device, layer, k, v, rope))?)
    }

    fn append<'py>(
        &mut self,
        queue: &Bound<'py, PyTuple>,
        batch: Vec<SequenceId>,
        layers: Vec<(Raw<'py>, Raw<'py>)>,
        rope: Option<&Bound<'py, Rope>>,
    ) -> Result<()> {
        let mut session = Session::new(queue)?;
        let views =
            layers.iter().map(|(k, v)| Ok((session.input("k", k)?, session.input("v", v)?)));
        let layers = views.collect::<Result<Vec<_>>>()?;
        let (device, rope) = (&session.device, rope.map(|rope| &rope.get().0));
        Ok(queue.py().detach(|| self.0.append(device, &ids(&batch), &layers, rope))?)
    }

    /// As `serve`, with `(q, layer)` for its inputs.
    fn serve<'py>(
        &self,
        queue: &Bound<'py, PyTuple>,
        inputs: (Raw<'py>, usize),
        extras: Option<Extras<'py>>,
        options: Options,
        modifiers: Modifiers<'py>,
        results: (Raw<'py>, Option<Raw<'py>>),
    ) -> Result<Report> {
        let mut session = Session::new(queue)?;
        let call = self.0.attention(inputs.1, session.input("q", &inputs.0)?)?;
        let call = configure(&mut session, call, extras, options)?;
        infer(session, call, &modifiers, &results)
    }

    fn save(
        &self,
        queue: &Bound<'_, PyTuple>,
        batch: Vec<SequenceId>,
        path: PathBuf,
        options: (String, Vec<u8>),
    ) -> Result<(u64, u64)> {
        let device = Session::new(queue)?.device;
        kv_files::save(queue.py(), options, |options| {
            self.0.save(&device, &ids(&batch), path, options)
        })
    }

    fn restore(&mut self, queue: &Bound<'_, PyTuple>, saved: &SavedKv) -> Result<Vec<SequenceId>> {
        let device = Session::new(queue)?.device;
        let restored = queue.py().detach(|| self.0.restore(&device, &saved.0))?;
        Ok(restored.into_iter().map(SequenceId).collect())
    }

    #[getter]
    fn has_step(&self) -> bool {
        self.0.kv_lengths().is_ok()
    }

    #[getter]
    fn format(&self) -> &'static str {
        self.0.format().name()
    }

    #[getter]
    fn max_length(&self) -> usize {
        self.0.max_length()
    }

    #[getter]
    fn free_pages(&self) -> usize {
        self.0.free_pages()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.bytes()
    }
}
