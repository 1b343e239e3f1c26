//! The kernels that stream through memory once: norms, softmax, elementwise functions and RoPE.

use onchip_plan::{Buffer, Target};

use crate::backend::cuda::mma::WARP_THREADS;
use crate::backend::cuda::program::{Declarations, Program, Source};
use crate::backend::type_codes::type_code;
use crate::error::Result;
use crate::spec::layer::{Function, NormKind};
use crate::tensor::DType;

const ROWS: Source = Source { name: "layer_rows", text: include_str!("rows.cu") };
const ELEMENTWISE: Source =
    Source { name: "layer_elementwise", text: include_str!("elementwise.cu") };
const ROTATE: Source = Source { name: "layer_rotate", text: include_str!("rotate.cu") };

const FUNCTIONS: [(Function, &str); 4] = [
    (Function::Silu, "SILU"),
    (Function::SwiGlu, "SWIGLU"),
    (Function::Add, "ADD"),
    (Function::Mul, "MUL"),
];

const THREADS: usize = 128;
const MOST_ROW_THREADS: usize = 512;

/// All that changes such a kernel's code. A `chunk` is the elements that one access moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Streaming {
    Rows {
        dtype: DType,
        chunk: usize,
        row_threads: usize,
        /// The kind, the types of the weight and of any bias, and whether there is a residual. Absent for softmax.
        norm: Option<(NormKind, DType, Option<DType>, bool)>,
    },
    Elementwise {
        dtype: DType,
        chunk: usize,
        function: Function,
    },
    Rotate {
        dtype: DType,
        chunk: usize,
        interleaved: bool,
    },
}

impl Streaming {
    /// The heads that a thread turns.
    pub const ROTATED_HEADS: usize = 4;

    /// The fewest threads that hold a row in their registers, or else the most that there can be.
    pub fn row_threads(columns: usize, chunk: usize) -> usize {
        columns.div_ceil(chunk * held_in_row(chunk)).next_power_of_two().clamp(4, MOST_ROW_THREADS)
    }

    /// The rows or chunks that a block takes.
    pub fn items_per_block(self) -> usize {
        match self {
            Self::Rows { row_threads, .. } => self.threads() / row_threads,
            Self::Elementwise { chunk, .. } => THREADS * held_of_elements(chunk),
            Self::Rotate { .. } => THREADS,
        }
    }

    fn threads(self) -> usize {
        match self {
            Self::Rows { row_threads, .. } => row_threads.max(THREADS),
            _ => THREADS,
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::Rows { dtype, chunk, row_threads, norm } => {
                let what = match norm {
                    None => "softmax",
                    Some((NormKind::Rms, ..)) => "rms norm",
                    Some((NormKind::Layer, ..)) => "layer norm",
                };
                format!("{what} {dtype} ({row_threads} threads a row, {chunk} at a time)")
            }
            Self::Elementwise { dtype, chunk, function } => {
                format!("{function:?} {dtype} ({chunk} at a time)").to_lowercase()
            }
            Self::Rotate { dtype, chunk, .. } => format!("rope {dtype} ({chunk} at a time)"),
        }
    }

    pub fn program(self, target: &Target) -> Result<Program> {
        let typed = |dtype, chunk: usize| {
            Declarations::default().int("DTYPE", type_code(dtype)).int("CHUNK", chunk)
        };
        let (source, declarations, buffers) = match self {
            Self::Rows { dtype, chunk, row_threads, norm } => {
                let (kind, weight, bias, residual) =
                    norm.unwrap_or((NormKind::Rms, dtype, None, false));
                let declarations = typed(dtype, chunk)
                    .int("ROW_THREADS", row_threads)
                    .int("HELD", held_in_row(chunk))
                    .flag("MAY_BE_LONGER", row_threads == MOST_ROW_THREADS)
                    .flag("SOFTMAX", norm.is_none())
                    .flag("CENTRED", kind == NormKind::Layer)
                    .int("WEIGHT_DTYPE", type_code(weight))
                    .flag("BIAS", bias.is_some())
                    .int("BIAS_DTYPE", type_code(bias.unwrap_or(dtype)))
                    .flag("RESIDUAL", residual);
                let bytes = size_of::<f32>() * self.threads() / WARP_THREADS;
                (ROWS, declarations, vec![Buffer::bytes("totals", bytes as u64).align(4).stages(2)])
            }
            Self::Elementwise { dtype, chunk, function } => {
                let named = FUNCTIONS
                    .iter()
                    .fold(typed(dtype, chunk), |all, &(known, name)| all.int(name, known as i32));
                let declarations =
                    named.int("FUNCTION", function as i32).int("HELD", held_of_elements(chunk));
                (ELEMENTWISE, declarations, Vec::new())
            }
            Self::Rotate { dtype, chunk, interleaved } => {
                let declarations = typed(dtype, chunk).flag("INTERLEAVED", interleaved);
                (ROTATE, declarations.int("HEADS", Self::ROTATED_HEADS), Vec::new())
            }
        };
        Program::planned(source, self.threads(), &declarations, buffers, target)
    }
}

/// The chunks of a row that a thread holds.
fn held_in_row(chunk: usize) -> usize {
    if chunk == 1 { 16 } else { 4 }
}

/// The chunks that a thread of an elementwise kernel has in flight.
fn held_of_elements(chunk: usize) -> usize {
    if chunk == 1 { 4 } else { 2 }
}
