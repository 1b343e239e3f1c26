//! Random calls that are large enough for the CPU to cut them up in every way that it has.
//!
//! Each must match the reference on one thread, and give the same bits on others.

use onchip::{Align, Attention, Buffer, DType, Device, DeviceId, DeviceOptions, View};
use onchip_check::{Expected, Problem, Random, Tensor};

const CALLS: u64 = 40;

struct Dice(Random);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        (self.0.number().to_bits() >> 4) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.below(3) == 0).then(|| make(self))
    }

    /// Queries and keys: decoding, a short chunk, a square, few keys, or one side empty.
    fn lengths(&mut self) -> [usize; 2] {
        let most = self.pick(&[
            [2, 3000],
            [2, 3000],
            [30, 2500],
            [300, 300],
            [700, 40],
            [0, 200],
            [70, 0],
        ]);
        most.map(|most| most - self.below(most / 2 + 1))
    }
}

/// A call as the reference takes it, and its tensors as onchip does.
struct Call {
    problem: Problem,
    buffers: [Option<Buffer>; 9],
}

impl Call {
    fn random(seed: u64) -> Self {
        let (mut dice, device) = (Dice(Random::new(seed)), Device::cpu().unwrap());
        let dtype = dice.pick(&[DType::F32, DType::F32, DType::F16, DType::BF16]);
        let (batch, kv_heads, packed) = (1 + dice.below(3), 1 + dice.below(3), dice.below(2) == 0);
        let heads = kv_heads * dice.pick(&[1, 1, 3, 4]);
        let (head_dim, value_dim) = dice.pick(&[(16, 16), (32, 16), (9, 20)]);
        let mut lengths = vec![dice.lengths(); batch];
        if packed {
            lengths.fill_with(|| dice.lengths());
        }
        let offsets = [0, 1].map(|side| {
            let total = |count: usize| lengths[..count].iter().map(|pair| pair[side] as i32).sum();
            (0..=batch).map(total).collect::<Vec<i32>>()
        });
        let longest = [0, 1].map(|side| lengths.iter().map(|pair| pair[side]).max().unwrap());
        let tokens = |side: usize, heads: usize, size: usize| match packed {
            true => vec![offsets[side][batch] as usize, heads, size],
            false => vec![batch, longest[side], heads, size],
        };
        let scores = |dice: &mut Dice| {
            [batch, heads, longest[0], longest[1]].map(|size| dice.pick(&[1, size])).to_vec()
        };
        let mut rows = tokens(0, heads, 1);
        let rank = rows.len() - 1;
        rows.pop();
        rows.swap(rank - 2, rank - 1);
        let shapes = [
            Some((dtype, tokens(0, heads, head_dim))),
            Some((dtype, tokens(1, kv_heads, head_dim))),
            Some((dtype, tokens(1, kv_heads, value_dim))),
            Some((dtype, tokens(0, heads, value_dim))),
            dice.maybe(|_| (DType::F32, rows)),
            dice.maybe(|dice| (dtype, scores(dice))),
            dice.maybe(|dice| (DType::Bool, scores(dice))),
            dice.maybe(|_| (DType::F32, vec![heads])),
            dice.maybe(|_| (DType::F32, vec![heads])),
        ];
        let mut sizes = [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.002, 1.0].into_iter();
        let buffers = shapes.map(|shape| {
            let (size, (dtype, shape)) = (sizes.next().unwrap(), shape?);
            let values: Vec<_> =
                (0..shape.iter().product()).map(|_| size * dice.0.number()).collect();
            let kept: Vec<_> = values.iter().map(|&value| value > -1.0).collect();
            match dtype {
                DType::Bool => Some(Buffer::from_slice(&device, &kept, &shape).unwrap()),
                _ => Some(Buffer::from_f32(&device, &values, dtype, &shape).unwrap()),
            }
        });

        let [q, k, v, d_out, d_lse, bias, mask, slopes, sinks] =
            buffers.each_ref().map(|buffer| Some(Tensor::read(buffer.as_ref()?).unwrap()));
        let mut problem = Problem::new(q.unwrap(), k.unwrap(), v.unwrap());
        (problem.d_out, problem.d_lse, problem.bias, problem.mask) = (d_out, d_lse, bias, mask);
        (problem.alibi_slopes, problem.sinks, problem.offsets) =
            (slopes, sinks, packed.then_some(offsets));
        let options = &mut problem.options;
        options.causal = dice.below(2) == 0;
        options.align = dice.maybe(|_| Align::TopLeft).unwrap_or_default();
        options.window.0 = dice.maybe(|dice| dice.pick(&[5, 150, 1300]));
        options.window.1 = dice.maybe(|dice| dice.pick(&[0, 70, 1300]));
        options.softcap = dice.maybe(|_| 3.0);
        options.dropout = dice.maybe(|_| (0.25, seed));
        // Large scores have an lse that is too coarse to use as it is.
        options.scale = dice.maybe(|_| 4.0).filter(|_| dtype == DType::F32);
        Self { problem, buffers }
    }

    fn run(&self, threads: usize) -> Vec<(&'static str, Vec<f32>)> {
        let device = Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(threads)).unwrap();
        let [q, k, v, d_out, d_lse, bias, mask, slopes, sinks] =
            self.buffers.each_ref().map(|buffer| buffer.as_ref().map(Buffer::view));
        let mut call =
            self.problem.options.apply(Attention::new(q.unwrap(), k.unwrap(), v.unwrap()));
        call = bias.map_or(call, |bias| call.bias(bias));
        call = mask.map_or(call, |mask| call.mask(mask));
        call = slopes.map_or(call, |slopes| call.alibi_slopes(slopes));
        call = sinks.map_or(call, |sinks| call.sinks(sinks));
        if let Some(offsets) = &self.problem.offsets {
            let [queries, keys] =
                offsets.each_ref().map(|side| View::new(side, &[side.len()]).unwrap());
            call = call.packed(queries, keys);
        }
        let result = call.run(&device).unwrap();
        let backward = call.backward(result.out.view(), result.lse.view(), d_out.unwrap());
        let gradients = d_lse.map_or(backward, |d_lse| backward.d_lse(d_lse)).run(&device).unwrap();
        let all = [
            ("out", Some(result.out)),
            ("lse", Some(result.lse)),
            ("d_q", Some(gradients.d_q)),
            ("d_k", Some(gradients.d_k)),
            ("d_v", Some(gradients.d_v)),
            ("d_bias", gradients.d_bias),
            ("d_sinks", gradients.d_sinks),
        ];
        all.into_iter()
            .filter_map(|(name, buffer)| Some((name, buffer?.to_f32().unwrap())))
            .collect()
    }
}

#[test]
fn any_number_of_threads_gives_the_same_right_bits() {
    let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    for seed in 0..CALLS {
        let call = Call::random(seed);
        let (expected, alone) = (Expected::of(&call.problem), call.run(1));
        for (name, values) in &alone {
            let comparison = expected.tensor(name).unwrap().compare(values);
            assert!(comparison.passed(), "seed {seed}: {comparison}");
        }
        for threads in [2, 7] {
            for ((name, got), (_, alone)) in call.run(threads).iter().zip(&alone) {
                assert!(
                    bits(got) == bits(alone),
                    "seed {seed}: {name} differs on {threads} threads"
                );
            }
        }
    }
}
