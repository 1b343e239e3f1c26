//! Attention, forward and backward.

use onchip::{Align, Attention, AttentionSpec, GradientsMut, OutputsMut, ViewMut};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::Result;
use crate::kernel_cache::Destination;
use crate::raw::Raw;
use crate::report::Report;
use crate::scratch::{Hint, Pass};
use crate::session::Session;

/// The Python half's `Options`: causal, top-left, window, scale, softcap, dropout, seed, deterministic.
pub type Options =
    (bool, bool, (Option<usize>, Option<usize>), Option<f32>, Option<f32>, f32, u64, bool);

/// The bias, mask, ALiBi slopes, sinks, stored seed and both offsets.
pub type Extras<'py> = [Option<Raw<'py>>; 7];

fn describe(
    session: &mut Session<'_>,
    (q, k, v, extras): (Raw, Raw, Raw, Option<Extras>),
    options: Options,
) -> Result<Attention<'static>> {
    let call =
        Attention::new(session.input("q", &q)?, session.input("k", &k)?, session.input("v", &v)?);
    configure(session, call, extras, options)
}

/// Applies the options that every kind of attention takes.
pub fn configure<'a>(
    session: &mut Session<'_>,
    call: Attention<'a>,
    extras: Option<Extras>,
    (causal, top_left, (left, right), scale, softcap, dropout, seed, deterministic): Options,
) -> Result<Attention<'a>> {
    let mut call = call
        .causal(causal)
        .align(if top_left { Align::TopLeft } else { Align::BottomRight })
        .window(left, right)
        .dropout(dropout, seed)
        .deterministic(deterministic);
    if let Some(bytes) = session.memory_budget {
        call = call.memory_budget(bytes);
    }
    if let Some(scale) = scale {
        call = call.scale(scale);
    }
    if let Some(softcap) = softcap {
        call = call.softcap(softcap);
    }
    let Some([bias, mask, slopes, sinks, seed, queries, keys]) = extras else { return Ok(call) };
    if let Some(bias) = bias {
        call = call.bias(session.input("bias", &bias)?);
    }
    if let Some(mask) = mask {
        call = call.mask(session.input("mask", &mask)?);
    }
    if let Some(slopes) = slopes {
        call = call.alibi_slopes(session.input("alibi_slopes", &slopes)?);
    }
    if let Some(sinks) = sinks {
        call = call.sinks(session.input("sinks", &sinks)?);
    }
    if let Some(seed) = seed {
        call = call.dropout_with_stored_seed(dropout, session.input("seed", &seed)?);
    }
    if let (Some(queries), Some(keys)) = (queries, keys) {
        // Offsets are never staged: on the host they are checked.
        let offsets = |name, raw| session.unmoved(name, raw);
        call = call.packed(offsets("cu_seqlens_q", &queries)?, offsets("cu_seqlens_k", &keys)?);
    }
    Ok(call)
}

/// Applies a builder's method if there is a value to give it.
pub fn with<T, V>(builder: T, value: Option<V>, method: impl FnOnce(T, V) -> T) -> T {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

struct Outputs {
    out: ViewMut<'static>,
    lse: Option<ViewMut<'static>>,
}

impl Outputs {
    fn lend(&mut self) -> OutputsMut<'_> {
        let lse = self.lse.as_mut().map(ViewMut::reborrow);
        with(OutputsMut::new(self.out.reborrow()), lse, OutputsMut::lse)
    }
}

/// Runs the forward pass into `out` and `lse`.
#[pyfunction]
pub fn attention<'py>(
    queue: &Bound<'py, PyTuple>,
    inputs: (Raw<'py>, Raw<'py>, Raw<'py>, Option<Extras<'py>>),
    options: Options,
    out: &Raw<'py>,
    lse: Option<&Raw<'py>>,
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let call = describe(&mut session, inputs, options)?;
    forward(session, &call, Pass::Forward, out, lse)
}

/// Runs a described call into `out` and `lse`.
pub fn forward(
    mut session: Session<'_>,
    call: &Attention<'_>,
    pass: Pass,
    out: &Raw<'_>,
    lse: Option<&Raw<'_>>,
) -> Result<Report> {
    let mut outputs = Outputs {
        out: session.output("out", out)?,
        lse: lse.map(|lse| session.output("lse", lse)).transpose()?,
    };
    let report = session.run(
        Hint::new(pass, outputs.out.view().shape()),
        &mut outputs,
        |device, outputs, scratch| {
            call.run_into(device, with(outputs.lend(), scratch, OutputsMut::scratch))
        },
        |device, outputs| call.prepare(device, &outputs.lend()),
    )?;
    let plan = session.memory_budget.map(|_| call.memory_plan(&session.device, &outputs.lend()));
    session.finish()?;
    Ok(Report::new(report, plan.transpose()?))
}

struct Gradients {
    qkv: [ViewMut<'static>; 3],
    bias: Option<ViewMut<'static>>,
    sinks: Option<ViewMut<'static>>,
}

impl Gradients {
    fn lend(&mut self) -> GradientsMut<'_> {
        let [d_q, d_k, d_v] = self.qkv.each_mut().map(ViewMut::reborrow);
        let [bias, sinks] =
            [&mut self.bias, &mut self.sinks].map(|view| view.as_mut().map(ViewMut::reborrow));
        let gradients = with(GradientsMut::new(d_q, d_k, d_v), bias, GradientsMut::d_bias);
        with(gradients, sinks, GradientsMut::d_sinks)
    }
}

/// Runs the backward pass, given `(out, lse, d_out, d_lse)`, into `(d_q, d_k, d_v, d_bias, d_sinks)`.
#[pyfunction]
pub fn attention_backward<'py>(
    queue: &Bound<'py, PyTuple>,
    inputs: (Raw<'py>, Raw<'py>, Raw<'py>, Option<Extras<'py>>),
    options: Options,
    given: (Raw<'py>, Raw<'py>, Raw<'py>, Option<Raw<'py>>),
    wanted: (Raw<'py>, Raw<'py>, Raw<'py>, Option<Raw<'py>>, Option<Raw<'py>>),
) -> Result<Report> {
    let ((out, lse, d_out, d_lse), (d_q, d_k, d_v, d_bias, d_sinks)) = (given, wanted);
    let mut session = Session::new(queue)?;
    let mut call = describe(&mut session, inputs, options)?.backward(
        session.input("out", &out)?,
        session.input("lse", &lse)?,
        session.input("d_out", &d_out)?,
    );
    if let Some(d_lse) = d_lse {
        call = call.d_lse(session.input("d_lse", &d_lse)?);
    }
    let mut output = |name, raw: Raw| session.output(name, &raw);
    let mut gradients = Gradients {
        qkv: [output("d_q", d_q)?, output("d_k", d_k)?, output("d_v", d_v)?],
        bias: d_bias.map(|raw| output("d_bias", raw)).transpose()?,
        sinks: d_sinks.map(|raw| output("d_sinks", raw)).transpose()?,
    };
    let report = session.run(
        Hint::new(Pass::Backward, gradients.qkv[0].view().shape()),
        &mut gradients,
        |device, gradients, scratch| {
            call.run_into(device, with(gradients.lend(), scratch, GradientsMut::scratch))
        },
        |device, gradients| call.prepare(device, &gradients.lend()),
    )?;
    let plan = session.memory_budget.map(|_| call.memory_plan(&session.device, &gradients.lend()));
    session.finish()?;
    Ok(Report::new(report, plan.transpose()?))
}

/// Gets one variant ready. The switches are causal, window, softcap, mask, ALiBi, dropout, packed,
/// backward, deterministic, batch-invariant and RoPE;
/// `decode` is the queries and the heads of a group.
#[pyfunction]
pub fn warm(
    destination: &Bound<'_, PyAny>,
    dtype: &str,
    head_dim: usize,
    value_dim: usize,
    bias: Option<&str>,
    serving: (Option<&str>, Option<(usize, usize)>),
    switches: [bool; 11],
) -> Result<Report> {
    let [
        causal,
        window,
        softcap,
        mask,
        alibi,
        dropout,
        packed,
        backward,
        deterministic,
        invariant,
        rope,
    ] = switches;
    let (cache, decode) = serving;
    let spec = AttentionSpec::new(dtype.parse()?, head_dim)
        .value_dim(value_dim)
        .bias(bias.map(str::parse).transpose()?)
        .causal(causal)
        .window(window)
        .softcap(softcap)
        .mask(mask)
        .alibi(alibi)
        .dropout(dropout)
        .packed(packed)
        .backward(backward)
        .deterministic(deterministic && backward)
        .batch_invariant(invariant)
        .rope(rope);
    let spec = with(spec, cache.map(str::parse).transpose()?, AttentionSpec::cache);
    let spec = with(spec, decode, |spec, (queries, group)| spec.decode(queries, group));
    destination.extract::<Destination>()?.warm(destination.py(), &spec)
}
