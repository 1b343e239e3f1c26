//! The forward and backward passes, as candle's custom operations.

use std::sync::OnceLock;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, Error, Layout, Result, Shape, Tensor, bail};
use onchip::{Attention, DType, GradientsMut, OutputsMut, View};

use crate::call::{Call, Sequences};
use crate::place::{self, Place};

type Gradients = (Option<Tensor>, Option<Tensor>, Option<Tensor>);

/// Attention's output, which remembers its way back if q, k or v does.
pub fn forward([q, k, v]: [&Tensor; 3], call: Call) -> Result<Tensor> {
    let lse = [q, k, v].iter().any(|tensor| tensor.track_op()).then(OnceLock::new);
    q.apply_op3(k, v, Operation { call, pass: Forward { lse } })
}

trait Pass {
    const NAME: &'static str;

    fn run<P: Place>(
        &self,
        place: &P,
        attention: Attention<'_>,
        qkv: [View<'_>; 3],
    ) -> Result<(P::Storage, Shape)>;

    fn gradients(&self, _: &Call, _: [&Tensor; 3], _: &Tensor, _: &Tensor) -> Result<Gradients> {
        Err(Error::BackwardNotSupported { op: Self::NAME })
    }
}

struct Forward {
    /// Kept only if there may be a backward pass.
    lse: Option<OnceLock<Tensor>>,
}

impl Pass for Forward {
    const NAME: &'static str = "onchip-attention";

    fn run<P: Place>(
        &self,
        place: &P,
        attention: Attention<'_>,
        [q, ..]: [View<'_>; 3],
    ) -> Result<(P::Storage, Shape)> {
        let device = place.device();
        let (out_shape, lse_shape) = attention.output_shapes(device).map_err(Error::wrap)?;
        let out = place.fresh(q.dtype(), count(&out_shape), |out| {
            let outputs = OutputsMut::new(out.reshape(&out_shape).map_err(Error::wrap)?);
            let run = |outputs| attention.run_into(device, outputs).map(drop).map_err(Error::wrap);
            let Some(kept) = &self.lse else { return run(outputs) };
            let lse = place.fresh(DType::F32, count(&lse_shape), |lse| {
                let outputs = outputs.lse(lse.reshape(&lse_shape).map_err(Error::wrap)?);
                attention.run_into(device, outputs).map(drop).map_err(Error::wrap)
            })?;
            kept.get_or_init(|| {
                Tensor::from_storage(P::wrap(lse), lse_shape, BackpropOp::none(), false)
            });
            Ok(())
        })?;
        Ok((out, out_shape.into()))
    }

    fn gradients(
        &self,
        call: &Call,
        [q, k, v]: [&Tensor; 3],
        out: &Tensor,
        d_out: &Tensor,
    ) -> Result<Gradients> {
        if matches!(call.sequences, Sequences::Paged { .. }) {
            bail!("a paged cache has no gradients; train through flash_attn_varlen");
        }
        if call.slopes.as_ref().is_some_and(Tensor::track_op) {
            bail!("alibi_slopes have no gradient; detach them");
        }
        let Some(lse) = self.lse.as_ref().and_then(OnceLock::get) else {
            bail!("the forward pass kept nothing for a backward pass");
        };
        let pass = Backward { out: out.detach(), lse: lse.clone(), d_out: d_out.detach() };
        let all = q.apply_op3(k, v, Operation { call: call.clone(), pass })?;
        let part = |start, like: &Tensor| {
            all.narrow(0, start, like.elem_count())?.reshape(like.shape()).map(Some)
        };
        let (after_q, after_k) = (q.elem_count(), q.elem_count() + k.elem_count());
        Ok((part(0, q)?, part(after_q, k)?, part(after_k, v)?))
    }
}

/// An operation has one result, so this gives the gradients of q, k and v end to end.
struct Backward {
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
}

impl Pass for Backward {
    const NAME: &'static str = "onchip-attention-backward";

    fn run<P: Place>(
        &self,
        place: &P,
        attention: Attention<'_>,
        [q, k, v]: [View<'_>; 3],
    ) -> Result<(P::Storage, Shape)> {
        let counts = [q, k, v].map(|view| count(view.shape()));
        let total = counts.iter().sum();
        let all = place::lend_all(place, [&self.out, &self.lse, &self.d_out].map(Some), |given| {
            let [out, lse, d_out] = given.map(|view| view.expect("every tensor is present"));
            place.fresh(q.dtype(), total, |all| {
                let run = || {
                    let (d_q, rest) = all.split_at(0, counts[0])?;
                    let (d_k, d_v) = rest.split_at(0, counts[1])?;
                    let gradients = GradientsMut::new(
                        d_q.reshape(q.shape())?,
                        d_k.reshape(k.shape())?,
                        d_v.reshape(v.shape())?,
                    );
                    attention.backward(out, lse, d_out).run_into(place.device(), gradients)
                };
                run().map(drop).map_err(Error::wrap)
            })
        })?;
        Ok((all, total.into()))
    }
}

fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

struct Operation<T> {
    call: Call,
    pass: T,
}

impl<T: Pass> Operation<T> {
    fn run<P: Place>(
        &self,
        place: &P,
        [q, k, v]: [(&P::Storage, &Layout); 3],
    ) -> Result<(P::Storage, Shape)> {
        let lent = [place::lend(place, q)?, place::lend(place, k)?, place::lend(place, v)?];
        let qkv = lent.each_ref().map(|(view, _)| *view);
        self.call.with(place, qkv, |attention| self.pass.run(place, attention, qkv))
    }
}

impl<T: Pass> CustomOp3 for Operation<T> {
    fn name(&self) -> &'static str {
        T::NAME
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.run(&place::Cpu::get()?, [(q, q_layout), (k, k_layout), (v, v_layout)])
    }

    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn cuda_fwd(
        &self,
        q: &CudaStorage,
        q_layout: &Layout,
        k: &CudaStorage,
        k_layout: &Layout,
        v: &CudaStorage,
        v_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        #[cfg(not(feature = "cuda"))]
        bail!("q is on a GPU; turn on the feature `cuda` of onchip-candle");
        #[cfg(feature = "cuda")]
        self.run(&place::Cuda::on(&q.device)?, [(q, q_layout), (k, k_layout), (v, v_layout)])
    }

    fn bwd(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        out: &Tensor,
        d_out: &Tensor,
    ) -> Result<Gradients> {
        self.pass.gradients(&self.call, [q, k, v], out, d_out)
    }
}
