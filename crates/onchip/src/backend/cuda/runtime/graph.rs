//! Recording a thread's calls as a CUDA graph, and replaying it.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys;

use super::driver::{call, output};
use super::stream::{RECORDER, Recorder, Stream};
use crate::backend::Replay;
use crate::error::Result;

pub(crate) struct Graph {
    stream: Stream,
    /// Null until the recording is whole. The driver lets only one thread launch it at a time.
    executable: Mutex<sys::CUgraphExec>,
    pinned: Vec<u64>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Graph {}
// SAFETY: as above, and launches take the lock.
unsafe impl Sync for Graph {}

impl Graph {
    /// Records what `work` queues on `stream` from this thread. That goes to a stream of its own, so other
    /// threads' calls run as ever.
    pub fn record(stream: Stream, work: &mut dyn FnMut()) -> Result<Self> {
        stream.refuse_while_recording("start another recording")?;
        let _entered = stream.gpu.enter()?;
        let mut graph = Self { stream, executable: Mutex::new(null_mut()), pinned: Vec::new() };
        let mut capture = Capture::begin(&mut graph)?;
        work();
        let steps = capture.end()?;
        drop(capture);
        // SAFETY: `steps` is a whole graph of ours, of which the executable needs nothing more.
        let executable = unsafe {
            let executable = output(|made| call!(cuGraphInstantiateWithFlags(made, steps, 0)));
            let _ = call!(cuGraphDestroy(steps));
            executable?
        };
        graph.executable = Mutex::new(executable);
        Ok(graph)
    }
}

impl Replay for Graph {
    fn replay(&self) -> Result<()> {
        self.stream.refuse_while_recording("replay another recording")?;
        let _entered = self.stream.gpu.enter()?;
        let executable = self.executable.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: every allocation that the graph uses is pinned.
        unsafe { call!(cuGraphLaunch(*executable, self.stream.handle())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(_entered) = self.stream.gpu.enter() else { return };
        let executable = *self.executable.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !executable.is_null() {
            // SAFETY: both are alive. Memory may be freed on other streams, so replays must be over first.
            unsafe {
                let _ = call!(cuStreamSynchronize(self.stream.handle()));
                let _ = call!(cuGraphExecDestroy(executable));
            }
        }
        self.stream.gpu.unpin(&self.pinned);
    }
}

/// Diverts this thread's calls while it lives, even if they panic.
struct Capture<'a> {
    graph: &'a mut Graph,
    handle: sys::CUstream,
    is_open: bool,
}

impl<'a> Capture<'a> {
    fn begin(graph: &'a mut Graph) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes the handle.
        let handle = unsafe { output(|stream| call!(cuStreamCreate(stream, flags))) }?;
        let mut capture = Self { graph, handle, is_open: false };
        // Relaxed, so that kernels can still be loaded and memory allocated.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream was just made.
        unsafe { call!(cuStreamBeginCapture_v2(handle, mode)) }?;
        capture.is_open = true;
        RECORDER.set(Some(Recorder { of: capture.graph.stream, handle, pinned: Vec::new() }));
        Ok(capture)
    }

    fn end(&mut self) -> Result<sys::CUgraph> {
        self.is_open = false;
        // SAFETY: the stream is capturing, and the call writes the handle.
        unsafe { output(|steps| call!(cuStreamEndCapture(self.handle, steps))) }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        self.graph.pinned = RECORDER.take().map(|recorder| recorder.pinned).unwrap_or_default();
        let abandoned = self.is_open.then(|| self.end());
        // SAFETY: both are ours, and nothing refers to them any more.
        unsafe {
            if let Some(Ok(steps)) = abandoned {
                let _ = call!(cuGraphDestroy(steps));
            }
            let _ = call!(cuStreamDestroy_v2(self.handle));
        }
    }
}
