//! One kernel, specialised: its WGSL files, the declarations generated for it, and its plan.

use std::fmt::{Display, Write};

use onchip_plan::{Buffer, Planner};

use super::tier::{Matrices, Tier};
use super::unroll::unrolled;
use crate::backend::type_codes::{TYPES, type_code};
use crate::error::{Result, error};
use crate::tensor::DType;

const COMMON: [&str; 2] =
    [include_str!("common/numbers.wgsl"), include_str!("common/tensors.wgsl")];
pub(crate) const ROPE: &str = include_str!("common/rope.wgsl");
/// For the few words that a kernel reads with `workgroupUniformLoad`, which cannot lie in its arena. Each such
/// variable has a multiple of 16 bytes, or it could put an arena where matrices cannot be loaded from.
const UNIFORM_BYTES: usize = 64;

/// How a kernel touches a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// This variant never has it.
    Absent,
    Read,
    /// Writes 16 bytes at a time.
    Quads,
    /// Writes 4 bytes at a time.
    Words,
    /// Writes parts of words, atomically, so that their other bits survive.
    Bits,
}

/// A struct of 32-bit numbers that a kernel reads as `launch.call`.
pub(crate) trait Parameters {
    const FIELDS: &'static str;
    fn append_to(&self, words: &mut Vec<u32>);
}

/// Declares [`Parameters`] for both languages at once.
macro_rules! parameters {
    ($(#[$doc:meta])* $visible:vis struct $name:ident { $($(#[$note:meta])* $field:ident: $type:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        $visible struct $name { $($(#[$note])* pub $field: $type,)* }

        impl $crate::backend::wgpu::shader::Parameters for $name {
            const FIELDS: &'static str = concat!($(stringify!($field), ": ", stringify!($type), ", ",)*);

            fn append_to(&self, words: &mut Vec<u32>) {
                words.extend([$(u32::from_ne_bytes(self.$field.to_ne_bytes())),*]);
            }
        }
    };
}
pub(crate) use parameters;

#[derive(Clone, Debug)]
pub(crate) struct Shader {
    pub name: &'static str,
    pub tier: Tier,
    pub threads: usize,
    /// The rows and columns of the result that one workgroup makes, for kernels that have tiles.
    pub tile: [usize; 2],
    /// Outputs first, then inputs from the largest down: those beyond the tier's bindings share the last.
    pub slots: Vec<(&'static str, Access)>,
    pub workgroup_bytes: usize,
    pub matrices: Option<Matrices>,
    traits: String,
    fields: &'static str,
    declarations: String,
    sources: Vec<&'static str>,
    subgroups: bool,
}

impl Shader {
    /// The last of `sources` defines `fn run(workgroup: u32)`.
    pub fn new<P: Parameters>(
        name: &'static str,
        tier: &Tier,
        threads: usize,
        sources: &[&'static str],
    ) -> Self {
        Self {
            name,
            tier: *tier,
            threads,
            tile: [1, 1],
            slots: Vec::new(),
            workgroup_bytes: 0,
            matrices: None,
            traits: String::new(),
            fields: P::FIELDS,
            declarations: String::new(),
            sources: sources.to_vec(),
            subgroups: false,
        }
    }

    pub fn describe(self, traits: String, tile: [usize; 2]) -> Self {
        Self { traits, tile, ..self }
    }

    pub fn write(mut self, name: &'static str, access: Access) -> Self {
        self.slots.push((name, access));
        self
    }

    pub fn read(self, names: &[&'static str]) -> Self {
        self.read_if(true, names)
    }

    pub fn read_if(mut self, bound: bool, names: &[&'static str]) -> Self {
        let access = if bound { Access::Read } else { Access::Absent };
        self.slots.extend(names.iter().map(|&name| (name, access)));
        self
    }

    pub fn number(self, name: &str, value: usize) -> Self {
        self.declare(format_args!("const {name}: u32 = {value};"))
    }

    pub fn flag(self, name: &str, value: bool) -> Self {
        self.declare(format_args!("const {name}: bool = {value};"))
    }

    pub fn dtype(self, name: &str, dtype: DType) -> Self {
        self.number(name, type_code(dtype).into())
    }

    pub fn source(mut self, source: &'static str) -> Self {
        self.sources.insert(0, source);
        self
    }

    fn declare(mut self, text: impl Display) -> Self {
        let _ = writeln!(self.declarations, "{text}");
        self
    }

    /// Adds `reduce.wgsl`. The plan must then have the buffer that [`exchange`] gives.
    pub fn reducing(mut self) -> Self {
        self.subgroups = !self.tier.is_baseline();
        self.source(include_str!("common/reduce.wgsl"))
    }

    /// Lays out the arena, which holds vectors of four 32-bit numbers.
    pub fn plan(self, buffers: Vec<Buffer>) -> Result<Self> {
        self.source(include_str!("common/arena.wgsl")).place("ARENA", 16, buffers)
    }

    /// Lays out two arenas, since WGSL cannot read one memory as two types: vectors of f32, and of f16.
    pub fn plan_for_matrices(
        mut self,
        matrices: Matrices,
        floats: Vec<Buffer>,
        halves: Vec<Buffer>,
    ) -> Result<Self> {
        let size = matrices.size;
        (self.matrices, self.subgroups) = (Some(matrices), true);
        let arenas = match matrices.scalar_pointers {
            true => include_str!("common/scalar_arenas.wgsl"),
            false => include_str!("common/vector_arenas.wgsl"),
        };
        self.source(arenas)
            .source(include_str!("common/halves.wgsl"))
            .number("SIDE", size)
            .declare(format_args!("alias Left = coop_mat{size}x{size}<f16, A>;"))
            .declare(format_args!("alias Right = coop_mat{size}x{size}<f16, B>;"))
            .declare(format_args!("alias Sum = coop_mat{size}x{size}<f32, C>;"))
            .place("HALVES", 8, halves)?
            .place("ARENA", 16, floats)
    }

    /// Declares `{arena}_LENGTH` and each buffer's `{NAME}_AT`, counted in vectors.
    fn place(mut self, arena: &str, vector_bytes: u64, buffers: Vec<Buffer>) -> Result<Self> {
        self.workgroup_bytes = self.workgroup_bytes.max(UNIFORM_BYTES);
        let plan = Planner::new(&self.tier.target())
            .capacity(self.tier.workgroup_bytes.saturating_sub(self.workgroup_bytes) as u64)
            .reuse(self.tier.memory_reuse)
            .buffers(buffers.into_iter().map(|buffer| buffer.align(16)))
            .solve()
            .map_err(|cause| {
                error!(
                    Unsupported,
                    "{} does not fit in {} bytes of workgroup memory ({cause}); allow it more",
                    self.label(),
                    self.tier.workgroup_bytes
                )
            })?;
        self.workgroup_bytes += plan.shared_bytes() as usize;
        for placed in plan.placements() {
            let name = format!("{}_AT", placed.name().to_uppercase());
            self = self.number(&name, (placed.offset() / vector_bytes) as usize);
        }
        let length = (plan.shared_bytes() / vector_bytes).max(1);
        Ok(self.number(&format!("{arena}_LENGTH"), length as usize))
    }

    pub fn label(&self) -> String {
        format!("{} {} {}", self.tier.name, self.name, self.traits).trim_end().into()
    }

    fn bound(&self) -> impl Iterator<Item = (&'static str, Access)> {
        self.slots.iter().copied().filter(|&(_, access)| access != Access::Absent)
    }

    /// How many storage buffers it binds.
    pub fn bindings(&self) -> usize {
        self.bound().count().min(self.tier.storage_buffers)
    }

    /// How many of its tensors have a binding to themselves.
    pub fn own_bindings(&self) -> usize {
        self.bindings() - usize::from(self.bound().count() > self.bindings())
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        if self.matrices.is_some() {
            text += "enable f16;\nenable wgpu_cooperative_matrix;\n";
        }
        let mut bound = 0;
        let slots = self.slots.iter().enumerate().map(|(slot, &(name, access))| {
            bound |= usize::from(access != Access::Absent) << slot;
            (name.to_uppercase(), slot)
        });
        let types = TYPES.iter().enumerate().map(|(code, (_, name))| (name.to_string(), code));
        let mut numbers: Vec<_> = slots.chain(types).collect();
        let counts = [("BOUND", bound), ("SLOTS", self.slots.len()), ("THREADS", self.threads)];
        numbers.extend(counts.map(|(name, value)| (name.into(), value)));
        for (name, value) in numbers {
            let _ = writeln!(text, "const {name}: u32 = {value};");
        }
        let _ = writeln!(text, "const NARROWS_TO_EVEN: bool = {};", self.tier.narrows_to_even);
        let _ = writeln!(text, "struct Call {{ {}}}", self.fields);
        let entry = match self.subgroups {
            true => include_str!("common/subgroups.wgsl"),
            false => include_str!("common/no_subgroups.wgsl"),
        };
        text += &self.declarations;
        text += &self.accessors();
        text.extend(COMMON.iter().chain(&self.sources).chain([&entry]).copied());
        if self.tier.unrolls { unrolled(&text) } else { text }
    }

    /// WGSL cannot pass a binding to a function. These take a slot's constant, and fold away once inlined.
    fn accessors(&self) -> String {
        let mut text = String::new();
        let mut cases = [const { String::new() }; 5];
        for (index, (name, access)) in self.bound().enumerate() {
            let binding = 1 + index.min(self.bindings() - 1);
            let (m, name) = (format!("memory_{binding}"), name.to_uppercase());
            let mut case = |function: usize, body: String| {
                let _ = writeln!(cases[function], "    case {name}: {{ {body} }}");
            };
            let element = match access {
                Access::Words => {
                    case(1, format!("return {m}[at];"));
                    case(3, format!("{m}[at] = value;"));
                    "u32"
                }
                Access::Bits => {
                    case(3, format!("atomicStore(&{m}[at], value);"));
                    case(
                        4,
                        format!("atomicAnd(&{m}[at], ~mask); atomicOr(&{m}[at], value & mask);"),
                    );
                    "atomic<u32>"
                }
                _ => {
                    case(0, format!("return {m}[at];"));
                    case(1, format!("return {m}[at >> 2][at & 3];"));
                    if access == Access::Quads {
                        case(2, format!("{m}[at] = value;"));
                    }
                    "vec4u"
                }
            };
            if index < self.bindings() {
                let _ = writeln!(
                    text,
                    "@group(0) @binding({binding}) var<storage, read_write> {m}: array<{element}>;"
                );
            }
        }
        let functions = [
            ("load_quad(slot: u32, at: u32) -> vec4u", "return vec4u();"),
            ("load_word(slot: u32, at: u32) -> u32", "return 0;"),
            ("store_quad(slot: u32, at: u32, value: vec4u)", ""),
            ("store_word(slot: u32, at: u32, value: u32)", ""),
            ("store_masked(slot: u32, at: u32, mask: u32, value: u32)", ""),
        ];
        for ((signature, default), cases) in functions.into_iter().zip(cases) {
            let _ = writeln!(
                text,
                "fn {signature} {{ switch slot {{\n{cases}    default: {{ {default} }}\n}} }}"
            );
        }
        text
    }
}

/// A buffer of `count` vectors of four 32-bit numbers.
pub(crate) fn vectors(name: &str, count: usize) -> Buffer {
    Buffer::bytes(name, 16 * count as u64)
}

/// A buffer of `count` f16 numbers.
pub(crate) fn halves(name: &str, count: usize) -> Buffer {
    Buffer::bytes(name, 2 * count as u64)
}

/// Where the threads of a workgroup meet to reduce.
pub(crate) fn exchange(threads: usize) -> Buffer {
    vectors("exchange", threads)
}

/// The first of the candidates that fits, or why the last does not.
pub(crate) fn first_fit<T>(
    candidates: impl IntoIterator<Item = T>,
    mut build: impl FnMut(T) -> Result<Shader>,
) -> Result<Shader> {
    let mut outcome = Err(error!(Unsupported, "no kernel has such tiles; leave them open"));
    for candidate in candidates {
        outcome = build(candidate);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}
