//! An attention problem on a device.

use onchip::{
    Attention, Buffer, DType, GradientsMut, KvView, OutputsMut, Report, Result, View, ViewMut,
};

use super::placed::{Placed, Placer};
use crate::cases::Staging;
use crate::problem::Problem;
use crate::serving::Serving;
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
        let serving = problem.serving.as_ref();
        let scales = |side: usize| Some(&serving?.block_scales.as_ref()?[side]);
        let factor = |side: usize| serving?.factors[side].as_ref();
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
            ("k_blocks", scales(0)),
            ("v_blocks", scales(1)),
            ("q_scale", factor(0)),
            ("k_scale", factor(1)),
            ("v_scale", factor(2)),
        ];
        let mut inputs = tensors
            .into_iter()
            .filter_map(|(name, tensor)| Some(placer.input(name, tensor?)))
            .collect::<Result<Vec<_>>>()?;
        for (name, values, shape) in index_tensors(problem).filter(|_| !staging.host_offsets) {
            inputs.push(placer.indices(name, values, &shape)?);
        }
        let seed = problem.options.dropout.filter(|_| staging.stored_seed);
        let seed = seed.map(|(_, seed)| Buffer::from_slice(placer.device, &[seed as i64], &[1]));
        Ok(Self { problem, staging, placer, inputs, seed: seed.transpose()? })
    }

    /// NaN-filled memory for the results of the forward pass.
    pub fn forward_outputs(&self) -> Result<Vec<Placed>> {
        let problem = self.problem;
        let mut outputs =
            vec![self.placer.output("out", problem.out_dtype(), &problem.out_shape())?];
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

    /// Scratch memory of just this size, at an odd address, if the case lends any.
    pub fn scratch(&self, bytes: usize) -> Result<Option<Placed>> {
        self.staging.scratch.then(|| self.placer.scratch(bytes)).transpose()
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

    /// Hands over an input that is to be written.
    pub fn take(&mut self, name: &str) -> Option<Placed> {
        let index = self.inputs.iter().position(|input| input.name == name)?;
        Some(self.inputs.remove(index))
    }

    /// Offsets, lengths or a page table, from the device or else from the host.
    pub fn indices(&self, name: &str) -> Result<Option<View<'_>>> {
        let host = index_tensors(self.problem).find(|(known, ..)| *known == name);
        let host = host.map(|(_, values, shape)| View::new(values, &shape));
        Ok(self.input(name)?.or(host.transpose()?))
    }

    pub fn input(&self, name: &str) -> Result<Option<View<'_>>> {
        self.inputs.iter().find(|input| input.name == name).map(Placed::view).transpose()
    }

    fn attention(&self) -> Result<Attention<'_>> {
        let [q, k, v] = [0, 1, 2].map(|index| self.inputs[index].view());
        let call = match &self.problem.serving {
            Some(serving) => self.over_cache(serving, [q?, k?, v?])?,
            None => Attention::new(q?, k?, v?),
        };
        let mut call = self.problem.options.apply(call);
        call = self.input("bias")?.map_or(call, |bias| call.bias(bias));
        call = self.input("mask")?.map_or(call, |mask| call.mask(mask));
        call = self.input("alibi_slopes")?.map_or(call, |slopes| call.alibi_slopes(slopes));
        call = self.input("sinks")?.map_or(call, |sinks| call.sinks(sinks));
        call = match (self.indices("cu_seqlens_q")?, self.indices("cu_seqlens_k")?) {
            (Some(queries), Some(keys)) => call.packed(queries, keys),
            (Some(queries), None) => call.packed_queries(queries),
            _ => call,
        };
        if let Some((seed, (probability, _))) = self.seed.as_ref().zip(self.problem.options.dropout)
        {
            call = call.dropout_with_stored_seed(probability, seed.view());
        }
        Ok(call)
    }

    fn over_cache<'s>(
        &'s self,
        serving: &'s Serving,
        [q, k, v]: [View<'s>; 3],
    ) -> Result<Attention<'s>> {
        let stored = |codes, scales, size| -> Result<_> {
            let quantized = |scales| KvView::quantized(codes, scales, size);
            Ok(self.input(scales)?.map_or(KvView::floats(codes), quantized))
        };
        let k = stored(k, "k_blocks", self.problem.q.axes()[3])?;
        let mut call =
            Attention::over_cache(q, k, stored(v, "v_blocks", self.problem.value_dim())?);
        call = self.indices("kv_lengths")?.map_or(call, |lengths| call.kv_lengths(lengths));
        call = self.indices("page_table")?.map_or(call, |table| call.page_table(table));
        call = self.input("q_scale")?.map_or(call, |scale| call.q_scale(scale));
        call = self.input("k_scale")?.map_or(call, |scale| call.k_scale(scale));
        call = self.input("v_scale")?.map_or(call, |scale| call.v_scale(scale));
        call = serving.rope.as_ref().map_or(call, |rope| call.rope(rope));
        Ok(serving.out_dtype.map_or(call, |dtype| call.out_dtype(dtype)))
    }
}

/// The name, values and shape of each i32 tensor of a problem.
fn index_tensors(problem: &Problem) -> impl Iterator<Item = (&'static str, &[i32], Vec<usize>)> {
    let (offsets, serving) = (problem.offsets.as_ref(), problem.serving.as_ref());
    let lists = [
        ("cu_seqlens_q", offsets.map(|[queries, _]| queries)),
        ("cu_seqlens_k", offsets.map(|[_, keys]| keys)),
        ("cu_seqlens_q", serving.and_then(|serving| serving.cu_seqlens_q.as_ref())),
        ("kv_lengths", serving.and_then(|serving| serving.kv_lengths.as_ref())),
    ];
    let table = serving.and_then(|serving| serving.page_table.as_ref()).map(|table| {
        let batch = problem.batch();
        ("page_table", &table[..], vec![batch, table.len() / batch.max(1)])
    });
    let lists =
        lists.into_iter().filter_map(|(name, list)| Some((name, &list?[..], vec![list?.len()])));
    lists.chain(table)
}

/// Outputs borrowed for writing, by name.
pub(super) struct Views<'a>(Vec<(String, ViewMut<'a>)>);

impl<'a> Views<'a> {
    pub fn new(outputs: &'a mut [Placed]) -> Result<Self> {
        let borrow = |placed: &'a mut Placed| Ok((placed.name.clone(), placed.view_mut()?));
        outputs.iter_mut().map(borrow).collect::<Result<_>>().map(Self)
    }

    pub fn take(&mut self, name: &str) -> Option<ViewMut<'a>> {
        let index = self.0.iter().position(|(known, _)| known == name)?;
        Some(self.0.swap_remove(index).1)
    }

    pub fn require(&mut self, name: &str) -> ViewMut<'a> {
        self.take(name).expect("every pass has its main outputs")
    }
}
