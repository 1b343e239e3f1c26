//! RoPE on its own, outside attention and appending.

use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::ops::operand::{MAX_SIZE, Named};
use crate::spec::call::Action;
use crate::spec::layer::{self, Turned};
use crate::spec::{Report, Rope};
use crate::tensor::{DType, View, ViewMut};

/// Turns each head of floats `[batch, tokens, heads, size]` by its token's position.
///
/// ```no_run
/// use onchip::{Device, Rope, Rotate, View};
///
/// let (rope, x) = (Rope::new(2, 1e4)?, View::new(&[1.0_f32, 0.0], &[1, 1, 1, 2])?);
/// let out = Rotate::new(&rope, View::new(&[1_i32], &[1, 1])?).run(&Device::cpu()?, x)?.to_f32()?;
/// assert!((out[0] - 1_f32.cos()).abs() < 1e-6 && (out[1] - 1_f32.sin()).abs() < 1e-6);
/// # Ok::<(), onchip::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rotate<'a> {
    rope: &'a Rope,
    positions: View<'a>,
}

impl<'a> Rotate<'a> {
    /// `positions` is i32 or i64 on the device: `[batch, tokens]`, or `[1, tokens]` or `[tokens]` for the
    /// whole batch. A negative position turns backwards.
    pub fn new(rope: &'a Rope, positions: View<'a>) -> Self {
        Self { rope, positions }
    }

    /// Turns `x` into a new buffer.
    pub fn run(&self, device: &Device, x: View<'_>) -> Result<Buffer> {
        heads(Named("x", &x))?;
        let mut out = Buffer::zeros(device, x.dtype(), x.shape())?;
        self.run_into(device, x, out.view_mut())?;
        Ok(out)
    }

    /// Turns `x` into the caller's memory, which is like it.
    pub fn run_into(&self, device: &Device, x: View<'_>, out: ViewMut<'_>) -> Result<Report> {
        self.dispatch(device, turned(device, &x, &out.view())?, None, Action::Run)
    }

    /// Checks, compiles and reports without the work. For [`run_in_place`](Self::run_in_place), give `q` twice.
    pub fn prepare(&self, device: &Device, x: View<'_>, out: View<'_>) -> Result<Report> {
        self.dispatch(device, turned(device, &x, &out)?, None, Action::Prepare)
    }

    /// Turns queries and keys where they are, in one launch. They may differ in their number of heads.
    pub fn run_in_place(&self, device: &Device, q: ViewMut<'_>, k: ViewMut<'_>) -> Result<Report> {
        let (q, k) = (q.view(), k.view());
        let ([batch, tokens, ..], [_, _, kv_heads, _]) =
            (heads(Named("q", &q))?, heads(Named("k", &k))?);
        Named("k", &k)
            .typed(q.dtype(), " like q")?
            .shaped(&[batch, tokens, kv_heads, q.shape()[3]], "to match q in all but its heads")?;
        let in_place =
            |name, view| Named(name, view).at(device.location()).map(|x| Turned { x, out: x });
        self.dispatch(device, in_place("q", &q)?, Some(in_place("k", &k)?), Action::Run)
    }

    fn dispatch(
        &self,
        device: &Device,
        first: Turned,
        second: Option<Turned>,
        action: Action,
    ) -> Result<Report> {
        let ([batch, tokens, _, size], dtype) = (first.x.shape, self.positions.dtype());
        ensure!(
            matches!(dtype, DType::I32 | DType::I64),
            WrongType,
            "positions is {dtype}; convert it to i32 or i64"
        );
        let shape = self.positions.shape();
        ensure!(
            shape == [batch, tokens] || shape == [1, tokens] || shape == [tokens],
            InvalidInput,
            "positions has shape {shape:?}, but it must be [{batch}, {tokens}], one for each token, or [{tokens}] for the whole batch"
        );
        let positions = Named("positions", &self.positions).at(device.location())?;
        let rope = self.rope.check(size)?;
        let mut tensors =
            [Some(first), second].into_iter().flatten().filter(|turned| turned.x.count() > 0);
        let (first, action) =
            tensors.next().map_or((first, Action::Prepare), |first| (first, action));
        device
            .backend()
            .rotate(&layer::Rotate { rope, positions, first, second: tensors.next() }, action)
    }
}

fn turned(device: &Device, x: &View<'_>, out: &View<'_>) -> Result<Turned> {
    let (x, location) = (Named("x", x), device.location());
    heads(x)?;
    Ok(Turned { x: x.at(location)?, out: Named("out", out).like(x)?.at(location)? })
}

fn heads(tensor: Named<'_, '_>) -> Result<[usize; 4]> {
    let Named(name, view) = tensor.float()?;
    let shape = view.shape();
    ensure!(
        shape.iter().all(|&size| size <= MAX_SIZE),
        InvalidInput,
        "{name} has shape {shape:?}, but the most along an axis is {MAX_SIZE}; split the call"
    );
    shape.try_into().map_err(|_| {
        error!(
            InvalidInput,
            "{name} has shape {shape:?}, but it must be [batch, tokens, heads, head size]"
        )
    })
}
