//! Any back end, with each call that gives a report timed. An ordinary device never comes this way.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use onchip_plan::Target;

use super::{Backend, EnergyCounter, Memory, Replay};
use crate::error::{Result, error};
use crate::spec::call::{Action, Backward, Forward, Merge, Operand, Step};
use crate::spec::serving::{Append, Transfer};
use crate::spec::{
    AttentionSpec, Ceilings, DeviceInfo, MemoryPlan, QuantizedMatrix, Report, WeightFormat, layer,
};
use crate::tensor::{DType, Location};

pub(crate) struct Measured(pub Arc<dyn Backend>);

impl Measured {
    fn measure(&self, action: Action, call: &dyn Fn(Action) -> Result<Report>) -> Result<Report> {
        // This compiles, which is no part of the time.
        let mut report = call(Action::Prepare)?;
        if action == Action::Prepare {
            return Ok(report);
        }
        let time = self.0.time(&mut || call(Action::Run).map(|ran| report = ran))?;
        Ok(report.timed(time))
    }
}

macro_rules! passed_on {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> $result {
            self.0.$name($($argument),*)
        }
    )*};
}

macro_rules! measured {
    ($($name:ident($call:ty),)*) => {$(
        fn $name(&self, call: &$call, action: Action) -> Result<Report> {
            self.measure(action, &|action| self.0.$name(call, action))
        }
    )*};
}

#[deny(clippy::missing_trait_methods, reason = "a default would hide the back end's own")]
impl Backend for Measured {
    measured! {
        attention(Forward),
        attention_backward(Backward),
        merge(Merge),
        append(Append),
        matmul(layer::MatMul),
        quantized_linear(layer::QuantizedLinear),
        norm(layer::Norm),
        softmax(layer::Softmax),
        rotate(layer::Rotate),
        elementwise(layer::Elementwise),
    }

    passed_on! {
        fn location() -> Location;
        fn info() -> &DeviceInfo;
        fn target() -> Option<Target>;
        fn energy_counter() -> Option<Box<dyn EnergyCounter>>;
        fn allocate(bytes: usize) -> Result<Box<dyn Memory>>;
        fn synchronize() -> Result<()>;
        fn is_recording() -> Result<bool>;
        fn time(work: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;
        fn measure_ceilings(dtype: DType) -> Result<Ceilings>;
        fn warm(spec: &AttentionSpec) -> Result<Report>;
        fn attention_memory(call: &Forward) -> Result<MemoryPlan>;
        fn attention_backward_memory(call: &Backward) -> Result<MemoryPlan>;
        fn transfer(call: &Transfer) -> Result<()>;
        fn quantize(weights: &Operand, format: WeightFormat) -> Result<QuantizedMatrix>;
        fn pack_weights(matrix: &QuantizedMatrix) -> Result<Vec<u8>>;
        fn unpack_weights(packed: &[u8], matrix: &mut QuantizedMatrix) -> Result<()>;
    }

    fn on_stream(&self, stream: *mut c_void) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self(self.0.on_stream(stream)?)))
    }

    fn can_record(&self) -> bool {
        false
    }

    fn record(&self, _work: &mut dyn FnMut()) -> Result<Box<dyn Replay>> {
        Err(error!(Unsupported, "a recorded call cannot be waited for; turn measure off"))
    }

    fn attention_step(&self, _: &Forward, _: Step) -> Result<Option<usize>> {
        Err(error!(
            Unsupported,
            "a call in steps has no one time; use run_into, or turn measure off"
        ))
    }
}
