//! The tensors of a call, from a file to a device.

use onchip::{Attention, Buffer, Device, View};
use onchip_check::{Options, Problem, Tensor};
use safetensors::SafeTensors;

use super::stored::Stored;
use crate::common::{Error, Result, warn};

const KNOWN: [&str; 11] = [
    "q",
    "k",
    "v",
    "bias",
    "mask",
    "alibi_slopes",
    "sinks",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "d_out",
    "d_lse",
];

/// A tensor, and another without which it means nothing.
const NEEDS: [(&str, &str); 3] =
    [("cu_seqlens_q", "cu_seqlens_k"), ("cu_seqlens_k", "cu_seqlens_q"), ("d_lse", "d_out")];

pub struct Inputs {
    pub q: Buffer,
    pub k: Buffer,
    pub v: Buffer,
    pub bias: Option<Buffer>,
    mask: Option<Buffer>,
    alibi_slopes: Option<Buffer>,
    pub sinks: Option<Buffer>,
    /// Kept on the host for every device, so that a fault in them is an error.
    offsets: Option<[Vec<i32>; 2]>,
    pub d_out: Option<Buffer>,
    pub d_lse: Option<Buffer>,
}

impl Inputs {
    pub fn load(file: &SafeTensors<'_>, device: &Device) -> Result<Self> {
        check_names(file)?;
        let find = |name| file.tensor(name).ok().map(|view| Stored { name, view });
        let required = |name| match find(name) {
            Some(tensor) => tensor.floats(device),
            None => Err(Error::input(format!(
                "there is no tensor named {name} (it holds {}); save the queries, keys and values as q, k and v",
                list(file.names())
            ))),
        };
        let optional = |name| find(name).map(|tensor| tensor.any_floats(device)).transpose();
        let offsets = find("cu_seqlens_q").zip(find("cu_seqlens_k"));
        let inputs = Self {
            q: required("q")?,
            k: required("k")?,
            v: required("v")?,
            d_out: find("d_out").map(|tensor| tensor.floats(device)).transpose()?,
            mask: find("mask").map(|tensor| tensor.mask(device)).transpose()?,
            offsets: offsets
                .map(|(q, k)| Ok::<_, Error>([q.offsets()?, k.offsets()?]))
                .transpose()?,
            bias: optional("bias")?,
            alibi_slopes: optional("alibi_slopes")?,
            sinks: optional("sinks")?,
            d_lse: optional("d_lse")?,
        };
        let unknown: Vec<_> =
            file.names().into_iter().filter(|name| !KNOWN.contains(name)).collect();
        if !unknown.is_empty() {
            warn(format_args!(
                "ignoring {}; the tensors that are read are {}",
                list(unknown),
                KNOWN.join(", ")
            ));
        }
        Ok(inputs)
    }

    pub fn attention(&self, options: &Options) -> Result<Attention<'_>> {
        let call = options.apply(Attention::new(self.q.view(), self.k.view(), self.v.view()));
        let call = self.bias.iter().fold(call, |call, x| call.bias(x.view()));
        let call = self.mask.iter().fold(call, |call, x| call.mask(x.view()));
        let call = self.alibi_slopes.iter().fold(call, |call, x| call.alibi_slopes(x.view()));
        let call = self.sinks.iter().fold(call, |call, x| call.sinks(x.view()));
        Ok(match &self.offsets {
            Some([q, k]) => call.packed(View::new(q, &[q.len()])?, View::new(k, &[k.len()])?),
            None => call,
        })
    }

    /// The same call for the reference. The library must have accepted it first.
    pub fn problem(&self, options: &Options) -> Result<Problem> {
        let read = |buffer: &Option<Buffer>| buffer.as_ref().map(Tensor::read).transpose();
        let mut problem =
            Problem::new(Tensor::read(&self.q)?, Tensor::read(&self.k)?, Tensor::read(&self.v)?);
        problem.bias = read(&self.bias)?;
        problem.mask = read(&self.mask)?;
        problem.alibi_slopes = read(&self.alibi_slopes)?;
        problem.sinks = read(&self.sinks)?;
        problem.d_out = read(&self.d_out)?;
        problem.d_lse = read(&self.d_lse)?;
        problem.offsets = self.offsets.clone();
        problem.options = *options;
        Ok(problem)
    }
}

fn check_names(file: &SafeTensors<'_>) -> Result<()> {
    let has = |name| file.tensor(name).is_ok();
    if let Some(name) = ["page_table", "kv_lengths"].into_iter().find(|name| has(name)) {
        return Err(Error::input(format!(
            "{name} describes a paged cache, which this version cannot read; \
             gather each sequence's keys and values, and pack them with cu_seqlens_q and cu_seqlens_k"
        )));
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
