//! One native call: its device and stream, its scratch, and the copies of host arrays sent to a GPU.
#![allow(unsafe_code)]

use onchip::{Buffer, DType, ErrorKind, Location, Report, View, ViewMut};
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::Device;
use crate::error::Result;
use crate::raw::{Parts, Raw, row_major};
use crate::scratch::Hint;

/// Lends views that are valid until [`finish`](Self::finish).
pub struct Session<'py> {
    py: Python<'py>,
    pub device: onchip::Device,
    pub memory_budget: Option<usize>,
    staged: bool,
    /// Takes a byte count, and gives a [`Raw`] from the allocator of the caller's library.
    allocate: Option<Bound<'py, PyAny>>,
    uploads: Vec<Buffer>,
    downloads: Vec<(Buffer, ViewMut<'static>)>,
}

impl<'py> Session<'py> {
    /// Reads the Python half's `Queue`: `(device, stream, staged, allocate)`.
    pub fn new(queue: &Bound<'py, PyTuple>) -> Result<Self> {
        let (device, stream, staged, allocate): (Bound<Device>, Option<usize>, _, _) =
            queue.extract()?;
        let &Device(ref device, memory_budget) = device.get();
        let device = match stream.map(std::ptr::with_exposed_provenance_mut) {
            // SAFETY: this is the current stream of the library that holds the arrays. It is in the
            // primary context, outlives the call, and orders that library's use of the memory.
            Some(stream) => unsafe { device.on_cuda_stream(stream) }?,
            None => device.clone(),
        };
        Ok(Self {
            py: queue.py(),
            device,
            memory_budget,
            staged,
            allocate,
            uploads: vec![],
            downloads: vec![],
        })
    }

    /// An input where it lies, even in a staged call.
    pub fn unmoved(&self, name: &str, raw: &Raw<'_>) -> Result<View<'static>> {
        let view = Parts::read(name, raw)?.view()?;
        // A staged call is not ordered against the stream that wrote such an array.
        if self.staged && view.location() != Location::Host {
            let message = format!(
                "{name} is on {}, but the call's first array is on cpu; keep them all in one place",
                view.location()
            );
            return Err(PyValueError::new_err(message).into());
        }
        Ok(view)
    }

    /// An input, where the device can read it.
    pub fn input(&mut self, name: &str, raw: &Raw<'_>) -> Result<View<'static>> {
        let view = self.unmoved(name, raw)?;
        if !self.staged {
            return Ok(view);
        }
        // A broadcast axis is sent once, not once for each index.
        let (shape, dtype, device) = (view.shape(), view.dtype(), &self.device);
        let axes = || shape.iter().copied().zip(view.strides().iter().copied());
        let distinct: Vec<_> =
            axes().map(|(size, stride)| if stride == 0 { size.min(1) } else { size }).collect();
        let strides: Vec<_> = std::iter::zip(axes(), row_major(&distinct))
            .map(|((_, stride), dense)| if stride == 0 { 0 } else { dense })
            .collect();
        let buffer = self.py.detach(|| -> Result<_> {
            Ok(Buffer::from_bytes(device, &gather(&view, &distinct)?, dtype, &distinct)?)
        })?;
        let (first, location) = (buffer.view().as_ptr(), device.location());
        self.uploads.push(buffer);
        // SAFETY: the strides stay inside the buffer, which the session keeps until the work is done.
        Ok(unsafe { View::from_raw_parts(first, location, dtype, shape, &strides) }?)
    }

    /// An [`input`](Self::input) that may be absent.
    pub fn optional(&mut self, name: &str, raw: &Option<Raw<'_>>) -> Result<Option<View<'static>>> {
        raw.as_ref().map(|raw| self.input(name, raw)).transpose()
    }

    /// A result: `raw` is a new row-major array, made where an input is.
    pub fn output(&mut self, name: &str, raw: &Raw<'_>) -> Result<ViewMut<'static>> {
        let target = Parts::read(name, raw)?.view_mut()?;
        if !self.staged {
            return Ok(target);
        }
        let mut buffer = Buffer::zeros(&self.device, target.view().dtype(), target.view().shape())?;
        let whole = buffer.view_mut();
        let view = whole.view();
        let (first, shape, strides) = (view.as_ptr().cast_mut(), view.shape(), view.strides());
        // SAFETY: this is the whole of a buffer that the session keeps, and reads only after the work.
        let lent = unsafe {
            ViewMut::from_raw_parts(first, view.location(), view.dtype(), shape, strides)
        }?;
        self.downloads.push((buffer, target));
        Ok(lent)
    }

    /// Runs a pass without the GIL, with scratch from the caller's allocator if there is one.
    ///
    /// The first try lends what such calls took before, which is mostly nothing. A call that needs more is
    /// refused before it does any work, and only then is its size asked for.
    pub fn run<T: Send>(
        &self,
        hint: Hint,
        results: &mut T,
        run: impl Fn(&onchip::Device, &mut T, Option<ViewMut>) -> onchip::Result<Report> + Sync,
        prepare: impl Fn(&onchip::Device, &mut T) -> onchip::Result<Report> + Sync,
    ) -> Result<Report> {
        let (py, device) = (self.py, &self.device);
        let Some(allocate) = &self.allocate else {
            return Ok(py.detach(|| run(device, results, None))?);
        };
        let attempt = |results: &mut T, bytes: usize| -> Result<_> {
            let owner = (bytes > 0).then(|| allocate.call1((bytes,))).transpose()?;
            let scratch = match &owner {
                Some(raw) => {
                    Parts::read("scratch", raw.cast().map_err(PyErr::from)?)?.view_mut()?
                }
                None => no_scratch(device.location())?,
            };
            Ok(py.detach(|| run(device, results, Some(scratch))))
        };
        let lent = hint.bytes();
        let refusal = match attempt(results, lent).inspect_err(|_| hint.forget())? {
            Ok(report) => {
                hint.record(lent, report.scratch_bytes());
                return Ok(report);
            }
            Err(error) if error.kind() == ErrorKind::InvalidInput => error,
            Err(error) => return Err(error.into()),
        };
        let needed = py.detach(|| prepare(device, results))?.scratch_bytes();
        if needed <= lent {
            return Err(refusal.into());
        }
        let report = attempt(results, needed)??;
        hint.record(lent, needed);
        Ok(report)
    }

    /// Runs a call that takes no scratch, without the GIL, and finishes.
    pub fn launch(
        self,
        run: impl FnOnce(&onchip::Device) -> onchip::Result<Report> + Send,
    ) -> Result<crate::report::Report> {
        let device = &self.device;
        let report = self.py.detach(|| run(device))?;
        self.finish()?;
        Ok(report.into())
    }

    /// Brings staged results back to the host.
    pub fn finish(self) -> Result<()> {
        for (buffer, target) in &self.downloads {
            let view = target.view();
            let length = view.shape().iter().product::<usize>() * view.dtype().bits() / 8;
            if length > 0 {
                let first = view.as_ptr().cast_mut();
                // SAFETY: a staged call's results are new row-major host arrays. Zeroing initialises them.
                let bytes = unsafe {
                    first.write_bytes(0, length);
                    std::slice::from_raw_parts_mut(first, length)
                };
                self.py.detach(|| buffer.read_bytes(0, bytes))?;
            }
        }
        Ok(())
    }
}

fn no_scratch(location: Location) -> onchip::Result<ViewMut<'static>> {
    let nowhere = std::ptr::without_provenance_mut(1 << 12);
    // SAFETY: it has no elements.
    unsafe { ViewMut::from_raw_parts(nowhere, location, DType::U8, &[0], &[1]) }
}

/// The bytes, in row-major order, of the part of a host view that starts at its origin and has `shape`.
fn gather(view: &View<'_>, shape: &[usize]) -> PyResult<Vec<u8>> {
    let size = view.dtype().bits() / 8;
    let length = shape.iter().product::<usize>() * size;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length).map_err(|_| {
        PyMemoryError::new_err("no host memory for the copy that is sent to the device")
    })?;
    let (mut outer, mut run) = (shape.len(), 1);
    while outer > 0 && view.strides()[outer - 1] == run as isize {
        outer -= 1;
        run *= shape[outer];
    }
    for mut index in 0..length.checked_div(run * size).unwrap_or(0) {
        let mut offset = 0;
        for axis in (0..outer).rev() {
            offset += (index % shape[axis]) as isize * view.strides()[axis];
            index /= shape[axis];
        }
        // SAFETY: these are `run` adjacent elements of the view, which is in host memory.
        bytes.extend_from_slice(unsafe {
            std::slice::from_raw_parts(view.as_ptr().offset(offset * size as isize), run * size)
        });
    }
    Ok(bytes)
}
