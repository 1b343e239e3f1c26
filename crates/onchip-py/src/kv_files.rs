//! Keys and values on disk: saved caches, a cache that spills, and tensors that are streamed.

use std::fs::File;
use std::path::PathBuf;

use onchip::{Attention, SaveOptions, SaveReport, SpillOptions, SpilledAttention};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::attention::{Extras, Options, configure, with};
use crate::device::Device;
use crate::error::Result;
use crate::kv_cache::shape;
use crate::raw::Raw;
use crate::report::Report;
use crate::rope::Rope;
use crate::serving::{Modifiers, infer};
use crate::session::Session;

/// Has `write` save with a codec and metadata, and gives the raw bytes and the file's.
pub fn save(
    py: Python<'_>,
    (codec, metadata): (String, Vec<u8>),
    write: impl FnOnce(&SaveOptions<'_>) -> onchip::Result<SaveReport> + Send,
) -> Result<(u64, u64)> {
    let options = SaveOptions::new().codec(codec.parse()?).metadata(&metadata);
    let report = py.detach(|| write(&options))?;
    Ok((report.raw_bytes, report.file_bytes))
}

/// What `onchip.SavedKv` holds.
#[pyclass(frozen, module = "onchip._native")]
pub struct SavedKv(pub onchip::SavedKv);

#[pymethods]
impl SavedKv {
    #[new]
    fn open(py: Python<'_>, path: PathBuf, tokens: usize) -> Result<Self> {
        Ok(Self(py.detach(|| onchip::SavedKv::open(path))?.truncated(tokens)))
    }

    /// The format, the KV heads, head size, value size and layers, the lengths and the metadata.
    fn describe(&self) -> (&'static str, [usize; 4], Vec<usize>, &[u8]) {
        let saved = &self.0;
        let sizes = [saved.kv_heads(), saved.head_dim(), saved.value_dim(), saved.layers()];
        (saved.format().name(), sizes, saved.lengths(), saved.metadata())
    }

    fn pages(&self, page_size: usize) -> usize {
        self.0.pages(page_size)
    }
}

/// What `onchip.SpillingKvCache` holds.
#[pyclass(module = "onchip._native")]
pub struct SpillingKvCache(onchip::SpillingKvCache);

#[pymethods]
impl SpillingKvCache {
    /// `spill` is the budget, the codec and the folder.
    #[new]
    fn new(
        device: &Bound<'_, Device>,
        format: &str,
        sizes: [usize; 4],
        max_length: Option<usize>,
        spill: (usize, String, Option<PathBuf>),
    ) -> Result<Self> {
        let (options, (budget, codec, folder)) = (shape(format, sizes, max_length)?, spill);
        let spill =
            with(SpillOptions::new(budget).codec(codec.parse()?), folder, SpillOptions::folder);
        let opened = &device.get().0;
        device.py().detach(|| {
            let cache = onchip::SpillingKvCache::new(opened, &options, &spill)?;
            // From here on, the memory is ready on every stream.
            opened.synchronize()?;
            Ok(Self(cache))
        })
    }

    fn append<'py>(
        &mut self,
        queue: &Bound<'py, PyTuple>,
        layer: usize,
        new: (Raw<'py>, Raw<'py>),
        rope: Option<&Bound<'py, Rope>>,
    ) -> Result<()> {
        let mut session = Session::new(queue)?;
        let (k, v) = (session.input("k", &new.0)?, session.input("v", &new.1)?);
        let (device, rope) = (&session.device, rope.map(|rope| &rope.get().0));
        Ok(queue.py().detach(|| self.0.append(device, layer, k, v, rope))?)
    }

    /// `scores` is the window, the scale and the softcap.
    fn attention<'py>(
        &mut self,
        queue: &Bound<'py, PyTuple>,
        layer: usize,
        q: &Raw<'py>,
        scores: (Option<usize>, Option<f32>, Option<f32>),
        rope: Option<&Bound<'py, Rope>>,
        out: &Raw<'py>,
    ) -> Result<()> {
        let mut session = Session::new(queue)?;
        let call = self.0.attention(layer, session.input("q", q)?).window(scores.0);
        let call = with(call, scores.1, SpilledAttention::scale);
        let call = with(call, scores.2, SpilledAttention::softcap);
        let call = with(call, rope.map(|rope| &rope.get().0), SpilledAttention::rope);
        let (out, device) = (session.output("out", out)?, &session.device);
        queue.py().detach(|| call.run_into(device, out))?;
        session.finish()
    }

    fn truncate(&mut self, queue: &Bound<'_, PyTuple>, length: usize) -> Result<()> {
        let device = Session::new(queue)?.device;
        Ok(queue.py().detach(|| self.0.truncate(&device, length))?)
    }

    fn save(
        &mut self,
        queue: &Bound<'_, PyTuple>,
        path: PathBuf,
        options: (String, Vec<u8>),
    ) -> Result<(u64, u64)> {
        let device = Session::new(queue)?.device;
        save(queue.py(), options, |options| self.0.save(&device, path, options))
    }

    fn restore(&mut self, queue: &Bound<'_, PyTuple>, saved: &SavedKv) -> Result<()> {
        let device = Session::new(queue)?.device;
        Ok(queue.py().detach(|| self.0.restore(&device, &saved.0))?)
    }

    /// The length, the bytes in memory, and the tokens and bytes on disk.
    fn figures(&self) -> (usize, usize, usize, u64) {
        (self.0.length(), self.0.bytes(), self.0.spilled_tokens(), self.0.spilled_bytes())
    }
}

/// What `onchip.RawKvFile` holds.
#[pyclass(frozen, module = "onchip._native")]
pub struct RawKvFile(onchip::RawKvFile);

#[pymethods]
impl RawKvFile {
    #[new]
    fn open(
        path: PathBuf,
        format: &str,
        k: (u64, Vec<usize>),
        v: (u64, Vec<usize>),
    ) -> Result<Self> {
        let dtype = format.parse::<onchip::KvFormat>()?.code_dtype();
        let file = File::open(&path).map_err(|cause| {
            PyErr::from(std::io::Error::new(
                cause.kind(),
                format!("cannot read {}: {cause}", path.display()),
            ))
        })?;
        Ok(Self(onchip::RawKvFile::new(file, dtype, (k.0, &k.1), (v.0, &v.1))?))
    }

    /// As `KvCache.serve`. There is only one layer.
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
        let call = Attention::over_file(session.input("q", &inputs.0)?, &self.0);
        let call = configure(&mut session, call, extras, options)?;
        infer(session, call, &modifiers, &results)
    }
}
