//! What a call has beside q, k and v, and the same call in onchip's terms.

use candle_core::{Error, Result, Tensor};
use onchip::{Attention, View};

use crate::place::{self, Place};

/// The keys that a query sees before and after its diagonal. `None` is all.
pub type Window = (Option<usize>, Option<usize>);

#[derive(Clone, Default)]
pub struct Call {
    pub scale: f32,
    pub window: Window,
    pub softcap: Option<f32>,
    pub slopes: Option<Tensor>,
    /// u8 `[sequences, 1, queries, keys]`.
    pub mask: Option<Tensor>,
    pub sequences: Sequences,
}

/// How the sequences lie in q, k and v.
#[derive(Clone, Default)]
pub enum Sequences {
    #[default]
    Batched,
    Packed {
        seqlens_q: Tensor,
        seqlens_k: Tensor,
    },
    Paged {
        seqlens_q: Tensor,
        lengths: Tensor,
        table: Tensor,
        /// A block of the cache is one page, or several of this size.
        page_size: usize,
    },
}

impl Call {
    /// Lends `work` the call, which borrows every tensor for so long.
    pub fn with<T>(
        &self,
        place: &impl Place,
        [q, k, v]: [View<'_>; 3],
        work: impl FnOnce(Attention<'_>) -> Result<T>,
    ) -> Result<T> {
        let (seqlens_q, seqlens_k, table, [k, v]) = match &self.sequences {
            Sequences::Batched => (None, None, None, [k, v]),
            Sequences::Packed { seqlens_q, seqlens_k } => {
                (Some(seqlens_q), Some(seqlens_k), None, [k, v])
            }
            Sequences::Paged { seqlens_q, lengths, table, page_size } => {
                let pages = [in_pages(k, *page_size)?, in_pages(v, *page_size)?];
                (Some(seqlens_q), Some(lengths), Some(table), pages)
            }
        };
        let tensors = [self.slopes.as_ref(), self.mask.as_ref(), seqlens_q, seqlens_k, table];
        place::lend_all(place, tensors, |[slopes, mask, queries, keys, table]| {
            // Causal calls have kernels of their own.
            let causal = self.window.1 == Some(0);
            let mut call = Attention::new(q, k, v)
                .scale(self.scale)
                .causal(causal)
                .window(self.window.0, self.window.1.filter(|_| !causal));
            if let Some(softcap) = self.softcap.filter(|&softcap| softcap != 0.0) {
                call = call.softcap(softcap);
            }
            call = slopes.map_or(call, |slopes| call.alibi_slopes(slopes));
            call = mask.map_or(call, |mask| call.mask(mask));
            work(match (queries.zip(keys), table) {
                (None, _) => call,
                (Some((queries, keys)), None) => call.packed(queries, keys),
                (Some((queries, lengths)), Some(table)) => {
                    call.packed_queries(queries).kv_lengths(lengths).page_table(table)
                }
            })
        })
    }
}

fn in_pages(cache: View<'_>, page_size: usize) -> Result<View<'_>> {
    match *cache.shape() {
        [blocks, block_size, heads, size] if block_size != page_size => {
            let pages = blocks * (block_size / page_size);
            cache.reshape(&[pages, page_size, heads, size]).map_err(Error::wrap)
        }
        _ => Ok(cache),
    }
}
