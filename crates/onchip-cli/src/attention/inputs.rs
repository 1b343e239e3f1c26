//! The tensors of a call, from a file to a device.

use onchip::{Attention, Buffer, DType, Device, Kv, RawKvFile, Rope};
use onchip_check::{Options, Problem, Serving, Tensor};

use super::stored::{Indices, Stored};
use super::tensor_file::TensorFile;
use crate::common::kv::{self, KvBuffer};
use crate::common::{Error, Result, warn};

const KNOWN: [&str; 16] = [
    "q",
    "k",
    "v",
    "bias",
    "mask",
    "alibi_slopes",
    "sinks",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "page_table",
    "kv_lengths",
    "q_scale",
    "k_scale",
    "v_scale",
    "d_out",
    "d_lse",
];

/// A tensor, and another without which it means nothing.
const NEEDS: [(&str, &str); 3] =
    [("page_table", "kv_lengths"), ("cu_seqlens_k", "cu_seqlens_q"), ("d_lse", "d_out")];

/// What the flags add to the tensors.
pub struct Settings {
    pub options: Options,
    pub rope: Option<Rope>,
    pub out_dtype: Option<DType>,
    /// Whether `k` and `v` are to be stored in another format, so that their type need not be that of `q`.
    pub has_format: bool,
    /// The most working memory of a pass.
    pub memory_budget: Option<usize>,
}

/// How much of a file is read.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    /// `k` and `v` stay in the file.
    pub streams: bool,
    /// See [`Stored::is_hollow`].
    pub is_hollow: bool,
}

pub struct Inputs {
    pub q: Buffer,
    pub k: Buffer,
    pub v: Buffer,
    /// If there is one, `k` and `v` are empty.
    kv_file: Option<RawKvFile>,
    pub bias: Option<Buffer>,
    mask: Option<Buffer>,
    alibi_slopes: Option<Buffer>,
    pub sinks: Option<Buffer>,
    cu_seqlens_q: Option<Indices>,
    cu_seqlens_k: Option<Indices>,
    page_table: Option<Indices>,
    kv_lengths: Option<Indices>,
    /// Those of q, k and v.
    factors: [Option<Buffer>; 3],
    pub d_out: Option<Buffer>,
    pub d_lse: Option<Buffer>,
}

impl Inputs {
    pub fn load(
        file: &TensorFile,
        device: &Device,
        Reading { streams, is_hollow }: Reading,
    ) -> Result<Self> {
        check_names(file)?;
        let find = |name| file.info(name).map(|info| Stored { name, info, file, is_hollow });
        let required = |name| match find(name) {
            Some(tensor) => Ok(tensor),
            None => Err(Error::input(format!(
                "there is no tensor named {name} (it holds {}); save the queries, keys and values as q, k and v",
                list(file.names())
            ))),
        };
        let optional = |name| find(name).map(|tensor| tensor.any_floats(device)).transpose();
        let indices = |name| find(name).map(|tensor| tensor.indices()).transpose();
        let factor = |name| find(name).map(|tensor| tensor.f32s(device)).transpose();
        let side = |name| match streams {
            true => Ok(Buffer::zeros(device, DType::F32, &[0])?),
            false => required(name)?.floats_or_fp8(device),
        };
        let inputs = Self {
            q: required("q")?.floats_or_fp8(device)?,
            k: side("k")?,
            v: side("v")?,
            kv_file: if streams { Some(required("k")?.in_file(&required("v")?)?) } else { None },
            d_out: find("d_out").map(|tensor| tensor.floats(device)).transpose()?,
            mask: find("mask").map(|tensor| tensor.mask(device)).transpose()?,
            cu_seqlens_q: indices("cu_seqlens_q")?,
            cu_seqlens_k: indices("cu_seqlens_k")?,
            page_table: indices("page_table")?,
            kv_lengths: indices("kv_lengths")?,
            factors: [factor("q_scale")?, factor("k_scale")?, factor("v_scale")?],
            bias: optional("bias")?,
            alibi_slopes: optional("alibi_slopes")?,
            sinks: optional("sinks")?,
            d_lse: optional("d_lse")?,
        };
        let unknown: Vec<_> =
            file.names().into_iter().filter(|name| !KNOWN.contains(name)).collect();
        if !unknown.is_empty() && !is_hollow {
            warn(format_args!(
                "ignoring {}; the tensors that are read are {}",
                list(unknown),
                KNOWN.join(", ")
            ));
        }
        Ok(inputs)
    }

    /// The memory that the tensors take.
    pub fn bytes(&self) -> usize {
        let Self { q, k, v, bias, mask, alibi_slopes, sinks, factors, d_out, d_lse, .. } = self;
        let optional = [bias, mask, alibi_slopes, sinks, d_out, d_lse].into_iter().chain(factors);
        let indices = [&self.cu_seqlens_q, &self.cu_seqlens_k, &self.page_table, &self.kv_lengths];
        let indices = indices.into_iter().flatten().map(|indices| size_of_val(&indices.values[..]));
        [q, k, v].into_iter().chain(optional.flatten()).map(kv::bytes).chain(indices).sum()
    }

    pub fn out_dtype(&self, settings: &Settings) -> DType {
        let usual = if self.q.dtype().bits() == 8 { DType::BF16 } else { self.q.dtype() };
        settings.out_dtype.unwrap_or(usual)
    }

    /// The call, over `stored` in place of the file's keys and values if that is given.
    pub fn attention<'a>(
        &'a self,
        settings: &'a Settings,
        stored: Option<&'a [KvBuffer; 2]>,
    ) -> Result<Attention<'a>> {
        let [q, k, v] = [&self.q, &self.k, &self.v].map(Buffer::view);
        let call = match (stored, &self.kv_file) {
            (Some([k, v]), _) => Attention::over_cache(q, k.view(), v.view()),
            (_, Some(file)) => Attention::over_file(q, file),
            _ if settings.has_format || self.kv_lengths.is_some() => {
                Attention::over_cache(q, Kv::floats(k), Kv::floats(v))
            }
            _ => Attention::new(q, k, v),
        };
        let call = settings.memory_budget.into_iter().fold(call, Attention::memory_budget);
        let call = settings.rope.iter().fold(settings.options.apply(call), Attention::rope);
        let call = settings.out_dtype.into_iter().fold(call, Attention::out_dtype);
        let [q_scale, k_scale, v_scale] = &self.factors;
        let call = q_scale.iter().fold(call, |call, x| call.q_scale(x.view()));
        let call = k_scale.iter().fold(call, |call, x| call.k_scale(x.view()));
        let call = v_scale.iter().fold(call, |call, x| call.v_scale(x.view()));
        let view = |indices: &'a Option<Indices>| indices.as_ref().map(Indices::view).transpose();
        let call = view(&self.page_table)?.into_iter().fold(call, Attention::page_table);
        let call = view(&self.kv_lengths)?.into_iter().fold(call, Attention::kv_lengths);
        let call = self.bias.iter().fold(call, |call, x| call.bias(x.view()));
        let call = self.mask.iter().fold(call, |call, x| call.mask(x.view()));
        let call = self.alibi_slopes.iter().fold(call, |call, x| call.alibi_slopes(x.view()));
        let call = self.sinks.iter().fold(call, |call, x| call.sinks(x.view()));
        Ok(match (view(&self.cu_seqlens_q)?, view(&self.cu_seqlens_k)?) {
            (Some(queries), Some(keys)) => call.packed(queries, keys),
            (Some(queries), None) => call.packed_queries(queries),
            _ => call,
        })
    }

    /// The call on the file's tensors, for the reference. The library must have accepted it first.
    pub fn problem(&self, settings: &Settings) -> Result<Problem> {
        let read = |buffer: &Option<Buffer>| buffer.as_ref().map(Tensor::read).transpose();
        let mut problem =
            Problem::new(Tensor::read(&self.q)?, Tensor::read(&self.k)?, Tensor::read(&self.v)?);
        problem.bias = read(&self.bias)?;
        problem.mask = read(&self.mask)?;
        problem.alibi_slopes = read(&self.alibi_slopes)?;
        problem.sinks = read(&self.sinks)?;
        problem.d_out = read(&self.d_out)?;
        problem.d_lse = read(&self.d_lse)?;
        problem.options = settings.options;
        let values = |indices: &Option<Indices>| indices.as_ref().map(|x| x.values.clone());
        problem.offsets =
            values(&self.cu_seqlens_q).zip(values(&self.cu_seqlens_k)).map(Into::into);
        // Only plain attention has gradients.
        if problem.d_out.is_none() {
            let serving = problem.serving.insert(Serving::default());
            serving.cu_seqlens_q =
                values(&self.cu_seqlens_q).filter(|_| self.cu_seqlens_k.is_none());
            (serving.page_table, serving.kv_lengths) =
                (values(&self.page_table), values(&self.kv_lengths));
            let [q, k, v] = &self.factors;
            serving.factors = [read(q)?, read(k)?, read(v)?];
            (serving.rope, serving.out_dtype) = (settings.rope.clone(), settings.out_dtype);
        }
        Ok(problem)
    }
}

fn check_names(file: &TensorFile) -> Result<()> {
    let has = |name| file.info(name).is_some();
    let has_batch = file.info("k").is_some_and(|k| k.shape.len() == 4);
    if has("cu_seqlens_q") && !has("cu_seqlens_k") && !has_batch {
        return Err(Error::input(
            "there is cu_seqlens_q but no cu_seqlens_k; add cu_seqlens_k, or give k and v as a cache of four axes",
        ));
    }
    match NEEDS.into_iter().find(|&(name, needed)| has(name) && !has(needed)) {
        Some((name, needed)) => Err(Error::input(format!(
            "there is {name} but no {needed}; add {needed} or remove {name}"
        ))),
        None => Ok(()),
    }
}

/// The first few names, quoted so that no character in them acts on a terminal.
fn list(mut names: Vec<&str>) -> String {
    const SHOWN: usize = 6;
    names.sort_unstable();
    let shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    match names.len() {
        0 => "no tensors".into(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}
