//! Operations on each element alone.

use super::axes::{Joined, Sizes};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Result, error};
use crate::ops::operand::Named;
use crate::spec::Report;
use crate::spec::call::Action;
use crate::spec::layer::{self, Function};
use crate::tensor::{View, ViewMut};

/// A function of one or two tensors of one float type, worked out in f32 and rounded to that type.
///
/// ```no_run
/// use onchip::{Device, Elementwise, View};
///
/// let (rows, row) = (View::new(&[1.0_f32, 2.0, 3.0, 4.0], &[2, 2])?, View::new(&[10.0_f32, 20.0], &[2])?);
/// assert_eq!(Elementwise::add(rows, row).run(&Device::cpu()?)?.to_f32()?, [11.0, 22.0, 13.0, 24.0]);
/// # Ok::<(), onchip::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Elementwise<'a> {
    function: Function,
    /// A function of one tensor has it twice.
    inputs: [View<'a>; 2],
}

impl<'a> Elementwise<'a> {
    /// `x / (1 + exp(-x))`.
    pub fn silu(x: View<'a>) -> Self {
        Self { function: Function::Silu, inputs: [x, x] }
    }

    /// `silu(gate) * up`, for tensors of one shape.
    pub fn swiglu(gate: View<'a>, up: View<'a>) -> Self {
        Self { function: Function::SwiGlu, inputs: [gate, up] }
    }

    /// `a + b`, which broadcast as in NumPy.
    pub fn add(a: View<'a>, b: View<'a>) -> Self {
        Self { function: Function::Add, inputs: [a, b] }
    }

    /// `a * b`, which broadcast as in NumPy.
    pub fn mul(a: View<'a>, b: View<'a>) -> Self {
        Self { function: Function::Mul, inputs: [a, b] }
    }

    /// Checks the inputs against each other, and gives the shape of the result.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        Ok(self.shape()?.to_vec())
    }

    /// Runs into a new buffer.
    pub fn run(&self, device: &Device) -> Result<Buffer> {
        let mut out = Buffer::zeros(device, self.inputs[0].dtype(), &self.shape()?)?;
        self.run_into(device, out.view_mut())?;
        Ok(out)
    }

    /// Runs into the caller's memory, which has the type of the inputs.
    pub fn run_into(&self, device: &Device, out: ViewMut<'_>) -> Result<Report> {
        self.dispatch(device, &out.view(), Action::Run)
    }

    /// Does all that [`run_into`](Self::run_into) would but the work: checks, compiles and reports.
    pub fn prepare(&self, device: &Device, out: View<'_>) -> Result<Report> {
        self.dispatch(device, &out, Action::Prepare)
    }

    fn dispatch(&self, device: &Device, out: &View<'_>, action: Action) -> Result<Report> {
        let ([a, b], function) = (self.named(), self.function);
        let out = Named("out", out)
            .shaped(&self.shape()?, "that of the result")?
            .typed(a.1.dtype(), " like the input")?;
        Joined::elements([out, a, b], device.location())?.launch(action, |[out, a, b], action| {
            let b = (function != Function::Silu).then_some(b);
            device.backend().elementwise(&layer::Elementwise { function, a, b, out }, action)
        })
    }

    fn named(&self) -> [Named<'_, 'a>; 2] {
        let names = match self.function {
            Function::Silu => ["x", "x"],
            Function::SwiGlu => ["gate", "up"],
            Function::Add | Function::Mul => ["a", "b"],
        };
        [0, 1].map(|index| Named(names[index], &self.inputs[index]))
    }

    fn shape(&self) -> Result<Sizes> {
        let [a, b] = self.named();
        a.float()?;
        match self.function {
            Function::Silu | Function::SwiGlu => b.like(a)?,
            Function::Add | Function::Mul => b.typed(a.1.dtype(), " like a")?,
        };
        let (a, b) = (a.1.shape(), b.1.shape());
        Sizes::broadcast(a, b).ok_or_else(|| {
            error!(
                InvalidInput,
                "a has shape {a:?} and b has {b:?}, which do not broadcast; from the last axis back, make each pair equal or one of them 1"
            )
        })
    }
}
