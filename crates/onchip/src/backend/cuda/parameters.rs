//! The structs that kernels are given. Each is declared once, here, for both Rust and CUDA.

use std::fmt::Write;
use std::marker::PhantomData;

use crate::backend::type_codes::{TYPES, type_code};
use crate::spec::Rope;

/// A type that CUDA lays out as Rust does.
pub(crate) trait Shared {
    fn declare(name: &str) -> String;

    /// Tells `visit` of every address in it.
    fn addresses(&self, _visit: &mut dyn FnMut(u64)) {}
}

macro_rules! scalars {
    ($($rust:ty => $cuda:literal),*) => {$(
        impl Shared for $rust {
            fn declare(name: &str) -> String {
                format!("{} {name}", $cuda)
            }
        }
    )*};
}
scalars!(u8 => "char", i32 => "int", u32 => "u32", i64 => "i64", u64 => "u64", f32 => "float");

impl<T: Shared, const N: usize> Shared for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }

    fn addresses(&self, visit: &mut dyn FnMut(u64)) {
        self.iter().for_each(|item| item.addresses(visit));
    }
}

/// An address on the device; null by default.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Pointer<T>(pub u64, PhantomData<T>);

impl<T> Pointer<T> {
    pub fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }
}

impl<T: Shared> Shared for Pointer<T> {
    fn declare(name: &str) -> String {
        T::declare(&format!("*{name}"))
    }

    fn addresses(&self, visit: &mut dyn FnMut(u64)) {
        visit(self.0);
    }
}

/// A RoPE's angles, which are too many for an array's `Default`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Turns(pub [u64; Rope::MAX_PAIRS]);

impl Default for Turns {
    fn default() -> Self {
        Self([0; Rope::MAX_PAIRS])
    }
}

impl Shared for Turns {
    fn declare(name: &str) -> String {
        <[u64; Rope::MAX_PAIRS]>::declare(name)
    }
}

/// Sequences that `list_tiles.cu` adds for tokens outside the offsets.
pub(crate) const STRAY_SEQUENCES: usize = 4;
/// Parts of a merge that fit in a kernel's parameters.
pub(crate) const FEW_PARTS: usize = 24;

macro_rules! shared_structs {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub(crate) struct $name { $($(#[$field_meta])* pub $field: $type,)* }

            impl Shared for $name {
                fn declare(name: &str) -> String {
                    format!("{} {name}", stringify!($name))
                }

                fn addresses(&self, visit: &mut dyn FnMut(u64)) {
                    $(self.$field.addresses(visit);)*
                }
            }
        )*

        /// The CUDA declarations of every struct here, and of the constants above.
        pub(crate) fn declarations() -> String {
            let types = TYPES.map(|(dtype, name)| format!("{name} = {}", type_code(dtype))).join(", ");
            let mut text = format!("constexpr int {types}, STRAY_SEQUENCES = {STRAY_SEQUENCES};\n");
            $(
                let (name, size, alignment) = (stringify!($name), size_of::<$name>(), align_of::<$name>());
                let fields = [$(<$type>::declare(stringify!($field))),*].join("; ");
                let _ = writeln!(text, "struct alignas({alignment}) {name} {{ {fields}; }};\nstatic_assert(sizeof({name}) == {size});");
            )*
            text
        }
    };
}

shared_structs! {
    #[repr(align(64))]
    struct TensorMap {
        opaque: [u64; 16],
    }

    /// A tensor of contiguous rows, or of single numbers. Strides are in bytes.
    struct Rows {
        first: Pointer<u8>,
        batch_stride: i64,
        token_stride: i64,
        head_stride: i64,
    }

    /// A tensor in any layout. Strides are in bytes.
    struct Strided {
        first: Pointer<u8>,
        strides: [i64; 4],
        /// The highest index of each axis.
        last: [i32; 4],
        dtype: i32,
    }

    /// Sizes and options. A tensor that is absent is null.
    struct Problem {
        batch: i32,
        queries: i32,
        keys: i32,
        heads: i32,
        /// Query heads for each KV head.
        group: i32,
        left: i32,
        right: i32,
        bottom_right: i32,
        scale: f32,
        softcap: f32,
        scale_over_softcap: f32,
        /// What takes a deferred score to base 2.
        deferred_factor: f32,
        dropout_threshold: u32,
        dropout_gain: f32,
        seed: u64,
        stored_seed: Pointer<u64>,
        bias: Strided,
        mask: Strided,
        alibi_slopes: Strided,
        sinks: Strided,
    }

    struct Sequence {
        first_query: i32,
        queries: i32,
        first_key: i32,
        keys: i32,
    }

    /// Stands for as many tiles of a packed sequence as there are heads.
    struct Slot {
        sequence: u32,
        first_of_sequence: u32,
    }

    struct Schedule {
        /// How many there are, unless packed.
        tiles: u32,
        /// On the side of the rows.
        heads: u32,
        /// How many columns of all heads together fit in L2.
        section_columns: i32,
        /// Hands tiles to persistent blocks; null if each block has at most one.
        counter: Pointer<u32>,
        sequences: Pointer<Sequence>,
        slots: Pointer<Slot>,
        slot_count: Pointer<u32>,
    }

    struct ForwardOutputs {
        out: Rows,
        lse: Rows,
    }

    struct Statistics {
        lse: f32,
        delta: f32,
    }

    struct BackwardTensors {
        statistics: Rows,
        d_q: Rows,
        d_k: Rows,
        d_v: Rows,
        d_bias: Strided,
        query_sums: Pointer<f32>,
        fragments_per_head: i64,
    }

    struct ValueBlocks {
        first: Pointer<u8>,
        per_head: i64,
    }

    struct TransposeValues {
        v: Rows,
        problem: Problem,
        schedule: Schedule,
        blocks: ValueBlocks,
    }

    struct HopperForward {
        q: TensorMap,
        k: TensorMap,
        v: TensorMap,
        problem: Problem,
        schedule: Schedule,
        outputs: ForwardOutputs,
        /// Only for FP8.
        value_blocks: ValueBlocks,
        /// What q, k and v are multiplied by; only for FP8 and caches.
        factors: [Strided; 3],
    }

    struct HopperBackward {
        q: TensorMap,
        k: TensorMap,
        v: TensorMap,
        d_out: TensorMap,
        problem: Problem,
        schedule: Schedule,
        tensors: BackwardTensors,
    }

    struct MmaForward {
        q: Rows,
        k: Rows,
        v: Rows,
        problem: Problem,
        schedule: Schedule,
        outputs: ForwardOutputs,
    }

    struct MmaBackward {
        q: Rows,
        k: Rows,
        v: Rows,
        d_out: Rows,
        problem: Problem,
        schedule: Schedule,
        tensors: BackwardTensors,
    }

    /// A number below 2^31 is divided by `value` by multiplying it by `inverse` and shifting it down.
    struct Divisor {
        value: u32,
        inverse: u32,
        shift: u32,
    }

    struct CacheTensor {
        codes: Rows,
        scales: Rows,
    }

    struct Pages {
        table: Strided,
        lengths: Strided,
        count: i32,
        /// The base-2 logarithm of the page size.
        shift: i32,
        /// The most keys that a sequence can have.
        capacity: i32,
    }

    struct Rotation {
        pairs: i32,
        interleaved: i32,
        gain: f32,
        turns: Turns,
    }

    /// A softmax over some keys: its reference, and the sum of its weights.
    #[repr(align(8))]
    struct Weights {
        reference: f32,
        sum: f32,
    }

    struct CacheOutputs {
        out: Strided,
        lse: Rows,
        sinks: Strided,
        partial_outs: Pointer<f32>,
        partial_weights: Pointer<Weights>,
        splits: i32,
        /// Of a partial output: whole blocks.
        width: i32,
        rotated: i32,
    }

    /// All that a block needs to ask for its first pages. It lies together because a block waits about
    /// 100 clocks for each 64 bytes of parameters that it touches, one after the other.
    #[repr(align(64))]
    struct CacheStart {
        /// The splits if they are one cluster, or else 1.
        cluster: Divisor,
        tiles_per_group: Divisor,
        kv_heads: Divisor,
        /// The splits if they are not.
        lone_splits: Divisor,
        /// Unless they are ragged.
        tiles_per_sequence: Divisor,
        is_ragged: i32,
        /// Without a table, a zero.
        table: Pointer<u8>,
        table_stride: i64,
        lengths: Pointer<u8>,
        length_stride: i64,
        batch: i32,
        queries: i32,
        keys: i32,
        group: i32,
        heads_per_tile: i32,
        tokens_per_tile: i32,
        /// The base-2 logarithms of the page size, and of the keys that a split is worth.
        page_shift: i32,
        split_shift: i32,
    }

    struct CacheAttention {
        start: CacheStart,
        q: Strided,
        k: CacheTensor,
        v: CacheTensor,
        is_paged: i32,
        page_count: i32,
        /// The inverse of `heads_per_tile` in 16 bits of fraction, rounded up.
        tokens_per_row: i32,
        aligned_queries: i32,
        evicts_first: i32,
        problem: Problem,
        schedule: Schedule,
        outputs: CacheOutputs,
        factors: [Strided; 3],
    }

    /// Apart, since large parameters make a launch slower.
    struct TurnedCacheAttention {
        call: CacheAttention,
        rope: Rotation,
    }

    struct HopperCacheForward {
        call: HopperForward,
        pages: Pages,
        k: Rows,
        v: Rows,
        /// Whether the call's maps of `k` and `v` are there, in boxes that lie within a page.
        has_boxes: i32,
    }

    struct TurnQueries {
        q: Strided,
        turned: Strided,
        schedule: Schedule,
        tile_rows: i32,
        /// Whether `q` has its sequences end to end already.
        ragged: i32,
        bottom_right: i32,
        rope: Rotation,
    }

    /// Pairs are the keys', then the values'.
    struct Append {
        sources: [Strided; 2],
        codes: [Strided; 2],
        scales: [Strided; 2],
        factors: [Strided; 2],
        token_offsets: Strided,
        pages: Pages,
        batch: i32,
        tokens: i32,
        heads: i32,
        /// In the wider of the two heads.
        blocks: i32,
        rotated: i32,
        rope: Rotation,
    }

    struct Relayout {
        from: Strided,
        to: Strided,
        count: u64,
        element_bytes: i32,
    }

    struct ListTiles {
        query_offsets: Strided,
        key_offsets: Strided,
        are_lengths: i32,
        batch: i32,
        queries: i32,
        keys: i32,
        key_major: i32,
        tile_rows: i32,
        sequences: Pointer<Sequence>,
        slots: Pointer<Slot>,
        slot_count: Pointer<u32>,
    }

    struct RowStatistics {
        out: Rows,
        d_out: Rows,
        lse: Rows,
        d_lse: Rows,
        statistics: Rows,
        rows: u64,
        queries: i32,
        heads: i32,
        /// 16-byte pieces in a row.
        chunks: i32,
        dtype: i32,
        reference_per_nat: f32,
    }

    struct SinkGradient {
        lse: Rows,
        statistics: Rows,
        sinks: Strided,
        d_sinks: Strided,
        batch: i32,
        queries: i32,
    }

    struct Partial {
        out: Strided,
        lse: Strided,
    }

    struct Merge {
        merged: Partial,
        rows: u64,
        part_count: i32,
        few_parts: [Partial; FEW_PARTS],
        many_parts: Pointer<Partial>,
    }

    /// What a matrix product's sums become.
    struct ProductResults {
        out: Strided,
        bias: Strided,
        rows: i32,
        columns: i32,
        depth: i32,
        multiplier: f32,
    }

    /// Quantised weights have a strip where other operands have a token.
    struct TiledProduct {
        left: Rows,
        right: Rows,
        results: ProductResults,
        right_evicts_first: i32,
    }

    struct HopperProduct {
        left: TensorMap,
        right: TensorMap,
        out: TensorMap,
        weights: Rows,
        results: ProductResults,
        tiles: u32,
    }

    struct RowCall {
        x: Strided,
        residual: Strided,
        sum: Strided,
        weight: Strided,
        bias: Strided,
        out: Strided,
        sizes: [u64; 4],
        rows: u64,
        eps: f32,
    }

    struct ElementwiseCall {
        a: Strided,
        b: Strided,
        out: Strided,
        sizes: [u64; 4],
        chunks: u64,
    }

    struct RotateCall {
        x: [Strided; 2],
        out: [Strided; 2],
        positions: Strided,
        items: u64,
        /// The batch, the tokens, the groups of heads in both tensors together, and the chunks of pairs.
        sizes: [u64; 4],
        wide_positions: i32,
        rope: Rotation,
    }

    struct Ceiling {
        rounds: i32,
        sums: Pointer<f32>,
    }
}

impl Divisor {
    /// One of 0, or above 2^31, belongs to a launch that never happens.
    pub fn new(value: usize) -> Self {
        let value = value.clamp(1, 1 << 31) as u64;
        let shift = 31 + value.next_power_of_two().ilog2();
        let inverse = if value.is_power_of_two() { 1 << 31 } else { (1 << shift) / value + 1 };
        Self { value: value as u32, inverse: inverse as u32, shift }
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn a_divisor_is_exact_beside_its_largest_multiples() {
        for value in (1..2000).chain([65_535, 65_537, (1 << 30) + 1, (1 << 31) - 1]) {
            let (divisor, most) = (Divisor::new(value as usize), (1_u64 << 31) - 1);
            for number in [0, value - 1, value, most / value * value - 1, most] {
                let quotient = (number * u64::from(divisor.inverse)) >> divisor.shift;
                assert_eq!(quotient, number / value, "{number} / {value}");
            }
        }
    }
}
