//! Attention over, and appending to, a cache that the caller owns.

use onchip::{Attention, Compute, Kv, KvAppend, KvFormat, KvViewMut, View, ViewMut};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::attention::{Extras, Options, configure, forward, with};
use crate::error::Result;
use crate::raw::{Parts, Raw};
use crate::report::Report;
use crate::rope::Rope;
use crate::scratch::{Hint, Pass};
use crate::session::Session;

/// Keys or values: floats, or codes with their block scales and the head size.
type Stored<'py> = (Raw<'py>, Option<(Raw<'py>, usize)>);

/// The page table, the lengths and the offsets of packed new tokens.
type Addressing<'py> = (Option<Raw<'py>>, Option<Raw<'py>>, Option<Raw<'py>>);

/// RoPE, batch invariance, integer products, and the scales of q, k and v.
pub type Modifiers<'py> =
    (Option<Bound<'py, Rope>>, bool, bool, Option<Raw<'py>>, Option<Raw<'py>>, Option<Raw<'py>>);

/// A format's name, the type of its codes, and how many codes and scales a head of `size` has.
#[pyfunction]
pub fn kv_layout(format: &str, size: usize) -> Result<(&'static str, &'static str, usize, usize)> {
    let format: KvFormat = format.parse()?;
    let (codes, scales) = (format.codes_per_head(size), format.scales_per_head(size));
    Ok((format.name(), format.code_dtype().name(), codes, scales))
}

/// Whether a format stores its blocks as their Walsh-Hadamard transform.
#[pyfunction]
pub fn is_rotated(format: &str) -> Result<bool> {
    Ok(format.parse::<KvFormat>()?.is_rotated())
}

/// Runs a forward pass that has no backward pass, into `(out, lse)`.
#[pyfunction]
pub fn serve<'py>(
    queue: &Bound<'py, PyTuple>,
    inputs: (Raw<'py>, Stored<'py>, Stored<'py>, Addressing<'py>),
    extras: Option<Extras<'py>>,
    options: Options,
    modifiers: Modifiers<'py>,
    results: (Raw<'py>, Option<Raw<'py>>),
) -> Result<Report> {
    let (q, k, v, addressing) = inputs;
    let mut session = Session::new(queue)?;
    let q = session.input("q", &q)?;
    let [table, lengths, offsets] = indices(&session, &addressing, "cu_seqlens_q")?;
    let call = if k.1.is_some() || v.1.is_some() || table.or(lengths).or(offsets).is_some() {
        Attention::over_cache(q, kv(&mut session, "k", &k)?, kv(&mut session, "v", &v)?)
    } else {
        Attention::new(q, session.input("k", &k.0)?, session.input("v", &v.0)?)
    };
    let call = with(call, table, Attention::page_table);
    let call = with(with(call, lengths, Attention::kv_lengths), offsets, Attention::packed_queries);
    let call = configure(&mut session, call, extras, options)?;
    infer(session, call, &modifiers, &results)
}

/// Applies the modifiers, and runs.
pub fn infer<'a>(
    mut session: Session<'_>,
    call: Attention<'a>,
    (rope, batch_invariant, int8, q_scale, k_scale, v_scale): &'a Modifiers<'_>,
    (out, lse): &(Raw<'_>, Option<Raw<'_>>),
) -> Result<Report> {
    let call = call.batch_invariant(*batch_invariant).out_dtype(Parts::read("out", out)?.dtype);
    let call = if *int8 { call.compute(Compute::Int8) } else { call };
    let call = with(call, rope.as_ref().map(|rope| &rope.get().0), Attention::rope);
    let call = with(call, session.optional("q_scale", q_scale)?, Attention::q_scale);
    let call = with(call, session.optional("k_scale", k_scale)?, Attention::k_scale);
    let call = with(call, session.optional("v_scale", v_scale)?, Attention::v_scale);
    forward(session, &call, Pass::OverCache, out, lse.as_ref())
}

/// Writes new keys and values, divided by `scales`, into the caller's cache.
#[pyfunction]
pub fn append<'py>(
    queue: &Bound<'py, PyTuple>,
    new: (Raw<'py>, Raw<'py>),
    cache: (Stored<'py>, Stored<'py>),
    addressing: Addressing<'py>,
    rope: Option<&Bound<'py, Rope>>,
    scales: (Option<Raw<'py>>, Option<Raw<'py>>),
) -> Result<Report> {
    let mut session = Session::new(queue)?;
    let (k, v) = (session.input("k", &new.0)?, session.input("v", &new.1)?);
    let [table, lengths, offsets] = indices(&session, &addressing, "cu_seqlens")?;
    let k_scale = session.optional("k_scale", &scales.0)?;
    let v_scale = session.optional("v_scale", &scales.1)?;
    let new = NewTokens {
        pair: [k, v],
        addressing: [table, lengths, offsets],
        scales: [k_scale, v_scale],
        rope: rope.map(|rope| &rope.get().0),
    };
    let mut targets = [Target::new("k_cache", &cache.0)?, Target::new("v_cache", &cache.1)?];
    let report = session.run(
        Hint::new(Pass::Append, k.shape()),
        &mut targets,
        |device, [k, v], scratch| {
            with(new.call(), scratch, KvAppend::scratch).run_into(device, k.lend(), v.lend())
        },
        |device, [k, v]| new.call().prepare(device, &k.lend().view(), &v.lend().view()),
    )?;
    Ok(report.into())
}

struct NewTokens<'a> {
    pair: [View<'a>; 2],
    addressing: [Option<View<'a>>; 3],
    scales: [Option<View<'a>>; 2],
    rope: Option<&'a onchip::Rope>,
}

impl NewTokens<'_> {
    fn call(&self) -> KvAppend<'_> {
        let Self { pair: [k, v], addressing: [table, lengths, offsets], scales, rope } = *self;
        let call = with(KvAppend::new(k, v), table, KvAppend::page_table);
        let call = with(with(call, lengths, KvAppend::kv_lengths), offsets, KvAppend::packed);
        let call = with(with(call, scales[0], KvAppend::k_scale), scales[1], KvAppend::v_scale);
        with(call, rope, KvAppend::rope)
    }
}

struct Target {
    codes: ViewMut<'static>,
    scales: Option<(ViewMut<'static>, usize)>,
}

impl Target {
    fn new(name: &str, (codes, scales): &Stored<'_>) -> Result<Self> {
        let write = |raw| Parts::read(name, raw)?.view_mut();
        let scales = scales.as_ref().map(|(scales, size)| write(scales).map(|view| (view, *size)));
        Ok(Self { codes: write(codes)?, scales: scales.transpose()? })
    }

    fn lend(&mut self) -> KvViewMut<'_> {
        match &mut self.scales {
            Some((scales, size)) => Kv::quantized(self.codes.reborrow(), scales.reborrow(), *size),
            None => Kv::floats(self.codes.reborrow()),
        }
    }
}

fn kv(
    session: &mut Session<'_>,
    name: &str,
    (codes, scales): &Stored<'_>,
) -> Result<Kv<View<'static>>> {
    let codes = session.input(name, codes)?;
    Ok(match scales {
        Some((scales, size)) => Kv::quantized(codes, session.input(name, scales)?, *size),
        None => Kv::floats(codes),
    })
}

/// These are never staged: on the host they are checked.
fn indices(
    session: &Session<'_>,
    (table, lengths, offsets): &Addressing<'_>,
    offsets_name: &str,
) -> Result<[Option<View<'static>>; 3]> {
    let read =
        |name, raw: &Option<Raw>| raw.as_ref().map(|raw| session.unmoved(name, raw)).transpose();
    Ok([read("page_table", table)?, read("kv_lengths", lengths)?, read(offsets_name, offsets)?])
}
