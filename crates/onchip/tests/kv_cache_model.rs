//! Whatever is done to a `KvCache`, it behaves as plain lists of tokens would.

mod common;

use std::collections::BTreeSet;

use common::{assert_close, devices, numbers, upload};
use onchip::{
    Attention, Buffer, DType, Device, ErrorKind, Kv, KvAppend, KvCache, KvCacheOptions, KvFormat,
    KvViewMut, Rope, SequenceId,
};
use onchip_check::Random;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, TestRunner};

const LAYERS: usize = 2;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
/// Of a key and a value. Rows of codes or of scales need padding in every format.
const SIZES: [usize; 2] = [70, 22];

#[derive(Clone, Debug)]
enum Action {
    Add,
    Fork(Index),
    Truncate(Index, Index),
    Free(Index),
    /// Each sequence with its count of new tokens, and whether all get the first one's count.
    Grow(Vec<(Index, usize)>, bool),
}

#[derive(Clone, Debug)]
struct Case {
    format: KvFormat,
    page_size: usize,
    pages: usize,
    max_length: usize,
    rope: bool,
    actions: Vec<Action>,
}

fn cases() -> impl Strategy<Value = Case> {
    let index = any::<Index>;
    let batch = prop::collection::vec((index(), 0..20_usize), 1..6);
    let action = prop_oneof![
        1 => Just(Action::Add),
        3 => index().prop_map(Action::Fork),
        2 => (index(), index()).prop_map(|(sequence, length)| Action::Truncate(sequence, length)),
        1 => index().prop_map(Action::Free),
        6 => (batch, any::<bool>()).prop_map(|(batch, even)| Action::Grow(batch, even)),
    ];
    let actions = prop::collection::vec(action, 1..40);
    (select(KvFormat::ALL), 0..=8_u32, 40..250_usize, 30..120_usize, any::<bool>(), actions)
        .prop_map(|(format, log_size, tokens, max_length, rope, actions)| {
            let page_size = 1 << log_size;
            Case { format, page_size, pages: tokens / page_size + 3, max_length, rope, actions }
        })
}

#[derive(Clone)]
struct Sequence {
    id: SequenceId,
    length: usize,
    /// Each layer's keys and values, token after token.
    tokens: [[Vec<f32>; 2]; LAYERS],
    /// A name for each page that it should hold; sequences that should share a page have the same.
    pages: Vec<usize>,
}

struct Trial<'a> {
    device: &'a Device,
    case: &'a Case,
    rope: Option<Rope>,
    random: Random,
    cache: KvCache,
    model: Vec<Sequence>,
    page_names: std::ops::RangeFrom<usize>,
}

impl Trial<'_> {
    fn act(&mut self, action: &Action) {
        let count = self.model.len();
        match action {
            Action::Fork(index) if count > 0 => {
                let parent = index.get(&self.model).clone();
                self.model.push(Sequence { id: self.cache.fork(parent.id).unwrap(), ..parent });
            }
            Action::Truncate(index, length) if count > 0 => {
                let sequence = index.get_mut(&mut self.model);
                sequence.length = length.index(sequence.length + 1);
                self.cache.truncate(sequence.id, sequence.length).unwrap();
                sequence.pages.truncate(sequence.length.div_ceil(self.case.page_size));
                for (tokens, size) in sequence.tokens.iter_mut().flatten().zip(SIZES.iter().cycle())
                {
                    tokens.truncate(sequence.length * KV_HEADS * size);
                }
            }
            Action::Free(index) if count > 0 => {
                self.cache.free(self.model.remove(index.index(count)).id).unwrap();
            }
            Action::Grow(wanted, even) if count > 0 => {
                let mut seen = BTreeSet::new();
                let batch: Vec<_> = wanted
                    .iter()
                    .map(|(index, tokens)| {
                        (index.index(count), if *even { wanted[0].1 } else { *tokens })
                    })
                    .filter(|(index, _)| seen.insert(*index))
                    .collect();
                self.grow(&batch, *even);
            }
            _ => {
                let id = self.cache.add_sequence();
                self.model.push(Sequence {
                    id,
                    length: 0,
                    tokens: Default::default(),
                    pages: Vec::new(),
                });
            }
        }
        for sequence in &self.model {
            assert_eq!(self.cache.length(sequence.id).unwrap(), sequence.length);
        }
        assert_eq!(self.cache.used_pages(), used_pages(&self.model));
        assert_eq!(self.cache.free_pages(), self.case.pages - used_pages(&self.model));
    }

    fn grow(&mut self, batch: &[(usize, usize)], even: bool) {
        let (ids, counts): (Vec<_>, Vec<_>) =
            batch.iter().map(|&(index, count)| (self.model[index].id, count)).unzip();
        let total: usize = counts.iter().sum();
        let new = [(); LAYERS]
            .map(|()| SIZES.map(|size| numbers(&mut self.random, total * KV_HEADS * size)));
        let grown = self.grown(batch, &new);

        let outer = if even { vec![ids.len(), counts[0]] } else { vec![total] };
        let tensor = |data: &[f32], heads, size| {
            upload(self.device, data, &[&outer[..], &[heads, size]].concat())
        };
        let buffers = new
            .each_ref()
            .map(|pair| [0, 1].map(|side| tensor(&pair[side], KV_HEADS, SIZES[side])));
        let layers = buffers.each_ref().map(|[k, v]| (k.view(), v.view()));
        let (cache, rope) = (&mut self.cache, self.rope.as_ref());
        let outcome = if even {
            cache.append(self.device, &ids, &layers, rope)
        } else {
            cache.reserve_ragged(self.device, &ids, &counts).map(|()| {
                for (layer, (k, v)) in layers.into_iter().enumerate() {
                    cache.write(self.device, layer, k, v, rope).unwrap();
                }
            })
        };
        let refusal = if grown.iter().any(|sequence| sequence.length > self.case.max_length) {
            Some(ErrorKind::InvalidInput)
        } else {
            (used_pages(&grown) > self.case.pages).then_some(ErrorKind::OutOfMemory)
        };
        assert_eq!(outcome.err().map(|error| error.kind()), refusal);
        if refusal.is_none() {
            self.model = grown;
            self.compare(batch, &outer);
        }
    }

    /// The model after the batch has had its new tokens, with no limit on room.
    fn grown(&mut self, batch: &[(usize, usize)], new: &[[Vec<f32>; 2]; LAYERS]) -> Vec<Sequence> {
        let (mut model, page_size, mut start) = (self.model.clone(), self.case.page_size, 0);
        for &(index, count) in batch {
            let holders = |page| model.iter().filter(|other| other.pages.contains(page)).count();
            let shares_last = model[index].pages.last().is_some_and(|page| holders(page) > 1);
            let sequence = &mut model[index];
            if count > 0 && shares_last && !sequence.length.is_multiple_of(page_size) {
                sequence.pages.pop();
            }
            sequence.length += count;
            let pages = sequence.length.div_ceil(page_size);
            sequence.pages.resize_with(pages, || self.page_names.next().unwrap());
            for (held, new) in sequence.tokens.iter_mut().zip(new) {
                for (side, token) in SIZES.map(|size| size * KV_HEADS).into_iter().enumerate() {
                    held[side].extend(&new[side][start * token..][..count * token]);
                }
            }
            start += count;
        }
        model
    }

    /// Attends from the step's sequences, each with its count of queries, in every layer.
    fn compare(&mut self, batch: &[(usize, usize)], outer: &[usize]) {
        let query = HEADS * SIZES[0];
        let data = numbers(&mut self.random, outer.iter().product::<usize>() * query);
        let q = upload(self.device, &data, &[outer, &[HEADS, SIZES[0]]].concat());
        for layer in 0..LAYERS {
            let found = self.run(self.cache.attention(layer, q.view()).unwrap());
            let mut rest = &data[..];
            let expected = batch.iter().flat_map(|&(index, count)| {
                let own = rest.split_off(..count * query).unwrap();
                self.dense(
                    &self.model[index],
                    layer,
                    &upload(self.device, own, &[1, count, HEADS, SIZES[0]]),
                )
            });
            assert_close(&found, &expected.collect::<Vec<_>>(), 1e-4);
        }
    }

    /// Attention over the model's tokens, stored all at once with no pages.
    fn dense(&self, sequence: &Sequence, layer: usize, q: &Buffer) -> Vec<f32> {
        let (format, device) = (self.case.format, self.device);
        let shape = |last| [1, sequence.length, KV_HEADS, last];
        let [k, v] =
            [0, 1].map(|side| upload(device, &sequence.tokens[layer][side], &shape(SIZES[side])));
        let mut memory = SIZES.map(|size| {
            [
                (format.code_dtype(), format.codes_per_head(size)),
                (DType::BF16, format.scales_per_head(size)),
            ]
            .map(|(dtype, last)| Buffer::zeros(device, dtype, &shape(last)).unwrap())
        });
        let append = KvAppend::new(k.view(), v.view());
        let append = self.rope.iter().fold(append, KvAppend::rope);
        let [keys, values] = stored(&mut memory);
        append.run_into(device, keys, values).unwrap();
        let [keys, values] = stored(&mut memory);
        self.run(Attention::over_cache(q.view(), keys.view(), values.view()))
    }

    fn run(&self, attention: Attention<'_>) -> Vec<f32> {
        let attention = self.rope.iter().fold(attention.causal(true), Attention::rope);
        attention.run(self.device).unwrap().out.to_f32().unwrap()
    }
}

fn stored(memory: &mut [[Buffer; 2]; 2]) -> [KvViewMut<'_>; 2] {
    let [keys, values] = memory;
    [(keys, SIZES[0]), (values, SIZES[1])].map(|([codes, scales], size)| match scales.shape()[3] {
        0 => Kv::floats(codes.view_mut()),
        _ => Kv::quantized(codes.view_mut(), scales.view_mut(), size),
    })
}

fn used_pages(model: &[Sequence]) -> usize {
    model.iter().flat_map(|sequence| &sequence.pages).collect::<BTreeSet<_>>().len()
}

fn play(device: &Device, case: &Case) {
    let options = KvCacheOptions::new(case.format, KV_HEADS, SIZES[0])
        .value_dim(SIZES[1])
        .layers(LAYERS)
        .page_size(case.page_size)
        .max_length(case.max_length);
    let mut trial = Trial {
        device,
        case,
        rope: case.rope.then(|| Rope::new(48, 100.0).unwrap()),
        random: Random::new(1),
        cache: KvCache::new(device, &options, case.pages).unwrap(),
        model: Vec::new(),
        page_names: 0..,
    };
    case.actions.iter().for_each(|action| trial.act(action));

    // A write that strayed into another sequence shows only when that one is read.
    let (batch, ids): (Vec<_>, Vec<_>) =
        trial.model.iter().enumerate().map(|(index, sequence)| ((index, 1), sequence.id)).unzip();
    trial.cache.reserve(device, &ids, 0).unwrap();
    trial.compare(&batch, &[ids.len(), 1]);
    ids.iter().for_each(|&id| trial.cache.free(id).unwrap());
    assert_eq!(trial.cache.free_pages(), case.pages);
}

#[test]
fn a_cache_behaves_as_lists_of_tokens() {
    for device in devices("the model of the KV cache") {
        // Each new format makes a GPU compile several kernels.
        let count = if device.target().is_some() { 6 } else { 200 };
        let config = Config { cases: count, failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new(config).run(&cases(), |case| {
            play(&device, &case);
            Ok(())
        });
        outcome.unwrap();
    }
}
