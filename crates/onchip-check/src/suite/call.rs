//! An attention problem on a device.

use onchip::{Attention, Buffer, DType, GradientsMut, OutputsMut, Report, Result, View, ViewMut};

use super::placed::{Placed, Placer};
use crate::cases::{Arrangement, Staging};
use crate::problem::Problem;
use crate::tensor::Tensor;

/// Whether to launch a pass, or only to compile it and ask for its report.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Prepare,
    Run,
}

/// The inputs of a problem, placed as its case says.
pub(super) struct Call<'a> {
    problem: &'a Problem,
    staging: Staging,
    pub placer: Placer<'a>,
    inputs: Vec<Placed>,
    seed: Option<Buffer>,
}

impl<'a> Call<'a> {
    pub fn new(problem: &'a Problem, staging: Staging, placer: Placer<'a>) -> Result<Self> {
        let placer = Placer { arrangement: staging.arrangement, only: staging.only, ..placer };
        let tensors = [
            ("q", Some(&problem.q)),
            ("k", Some(&problem.k)),
            ("v", Some(&problem.v)),
            ("bias", problem.bias.as_ref()),
            ("mask", problem.mask.as_ref()),
            ("alibi_slopes", problem.alibi_slopes.as_ref()),
            ("sinks", problem.sinks.as_ref()),
            ("d_out", problem.d_out.as_ref()),
            ("d_lse", problem.d_lse.as_ref()),
        ];
        let mut inputs = tensors
            .into_iter()
            .filter_map(|(name, tensor)| Some(placer.input(name, tensor?)))
            .collect::<Result<Vec<_>>>()?;
        if let Some([queries, keys]) = problem.offsets.as_ref().filter(|_| !staging.host_offsets) {
            inputs.push(placer.offsets("cu_seqlens_q", queries)?);
            inputs.push(placer.offsets("cu_seqlens_k", keys)?);
        }
        let seed = problem.options.dropout.filter(|_| staging.stored_seed);
        let seed = seed.map(|(_, seed)| Buffer::from_slice(placer.device, &[seed as i64], &[1]));
        Ok(Self { problem, staging, placer, inputs, seed: seed.transpose()? })
    }

    /// NaN-filled memory for the results of the forward pass.
    pub fn forward_outputs(&self) -> Result<Vec<Placed>> {
        let problem = self.problem;
        let mut outputs = vec![self.placer.output("out", problem.q.dtype, &problem.out_shape())?];
        if problem.d_out.is_some() || !self.staging.fewest_outputs {
            outputs.push(self.placer.output("lse", DType::F32, &problem.lse_shape())?);
        }
        Ok(outputs)
    }

    /// NaN-filled memory for the gradients.
    pub fn backward_outputs(&self) -> Result<Vec<Placed>> {
        let Problem { q, k, v, bias, sinks, .. } = self.problem;
        let optional =
            |tensor: &'a Option<Tensor>| tensor.as_ref().filter(|_| !self.staging.fewest_outputs);
        let tensors = [
            ("d_q", Some(q)),
            ("d_k", Some(k)),
            ("d_v", Some(v)),
            ("d_bias", optional(bias)),
            ("d_sinks", optional(sinks)),
        ];
        let place = |(name, of): (_, Option<&Tensor>)| {
            of.map(|of| self.placer.output(name, of.dtype, &of.shape))
        };
        tensors.into_iter().filter_map(place).collect()
    }

    /// Scratch memory of just the size that a report asks for, at an odd address, if the case lends any.
    pub fn scratch(&self, report: &Report) -> Result<Option<Placed>> {
        let placer = Placer { arrangement: Arrangement::Shifted, only: &[], ..self.placer };
        let lend = || placer.output("scratch", DType::U8, &[report.scratch_bytes()]);
        self.staging.scratch.then(lend).transpose()
    }

    pub fn forward(&self, outputs: &mut [Placed], action: Action) -> Result<Report> {
        let mut views = Views::new(outputs)?;
        let mut outputs = OutputsMut::new(views.require("out"));
        if let Some(lse) = views.take("lse") {
            outputs = outputs.lse(lse);
        }
        if let Some(scratch) = views.take("scratch") {
            outputs = outputs.scratch(scratch);
        }
        match action {
            Action::Prepare => self.attention()?.prepare(self.placer.device, &outputs),
            Action::Run => self.attention()?.run_into(self.placer.device, outputs),
        }
    }

    /// `saved` starts with `out` and `lse`.
    pub fn backward(
        &self,
        saved: &[Placed],
        outputs: &mut [Placed],
        action: Action,
    ) -> Result<Report> {
        let d_out = self.input("d_out")?.expect("a backward case has d_out");
        let call = self.attention()?.backward(saved[0].view()?, saved[1].view()?, d_out);
        let call = self.input("d_lse")?.map_or(call, |d_lse| call.d_lse(d_lse));
        let mut views = Views::new(outputs)?;
        let mut gradients =
            GradientsMut::new(views.require("d_q"), views.require("d_k"), views.require("d_v"));
        if let Some(d_bias) = views.take("d_bias") {
            gradients = gradients.d_bias(d_bias);
        }
        if let Some(d_sinks) = views.take("d_sinks") {
            gradients = gradients.d_sinks(d_sinks);
        }
        if let Some(scratch) = views.take("scratch") {
            gradients = gradients.scratch(scratch);
        }
        match action {
            Action::Prepare => call.prepare(self.placer.device, &gradients),
            Action::Run => call.run_into(self.placer.device, gradients),
        }
    }

    fn input(&self, name: &str) -> Result<Option<View<'_>>> {
        self.inputs.iter().find(|input| input.name == name).map(Placed::view).transpose()
    }

    fn attention(&self) -> Result<Attention<'_>> {
        let [q, k, v] = [0, 1, 2].map(|index| self.inputs[index].view());
        let mut call = self.problem.options.apply(Attention::new(q?, k?, v?));
        call = self.input("bias")?.map_or(call, |bias| call.bias(bias));
        call = self.input("mask")?.map_or(call, |mask| call.mask(mask));
        call = self.input("alibi_slopes")?.map_or(call, |slopes| call.alibi_slopes(slopes));
        call = self.input("sinks")?.map_or(call, |sinks| call.sinks(sinks));
        if let Some([queries, keys]) = &self.problem.offsets {
            let view = |name, host: &'a [i32]| {
                self.input(name)?.map_or_else(|| View::new(host, &[host.len()]), Ok)
            };
            call = call.packed(view("cu_seqlens_q", queries)?, view("cu_seqlens_k", keys)?);
        }
        if let Some((seed, (probability, _))) = self.seed.as_ref().zip(self.problem.options.dropout)
        {
            call = call.dropout_with_stored_seed(probability, seed.view());
        }
        Ok(call)
    }
}

/// Outputs borrowed for writing, by name.
struct Views<'a>(Vec<(String, ViewMut<'a>)>);

impl<'a> Views<'a> {
    fn new(outputs: &'a mut [Placed]) -> Result<Self> {
        let borrow = |placed: &'a mut Placed| Ok((placed.name.clone(), placed.view_mut()?));
        outputs.iter_mut().map(borrow).collect::<Result<_>>().map(Self)
    }

    fn take(&mut self, name: &str) -> Option<ViewMut<'a>> {
        let index = self.0.iter().position(|(known, _)| known == name)?;
        Some(self.0.swap_remove(index).1)
    }

    fn require(&mut self, name: &str) -> ViewMut<'a> {
        self.take(name).expect("every pass has its main outputs")
    }
}
