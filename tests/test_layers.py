"""The layer's functions on PyTorch's tensors: values, gradients, and PyTorch's subsystems."""

import copy
import functools
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional

import onchip
from reference import assert_close_to, capture, no_waiting, randn

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
POSITIONS = [[0, 1, 2, 900, 70_000], [5, 4, 3, -2, 1]]


def rms(x, weight, eps=1e-6):
    wide = x if x.dtype == torch.float64 else x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight


def layer(x, weight, bias=None, eps=1e-5):
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def turned(x, rope):
    angles = torch.tensor(POSITIONS)[..., None, None] * torch.tensor(
        rope.frequencies, dtype=torch.float64
    )
    cos, sin = ((rope.gain * f(angles)).to(x) for f in (torch.cos, torch.sin))
    head, rest = x[..., : rope.rotary_dim], x[..., rope.rotary_dim :]
    a, b = (head[..., 0::2], head[..., 1::2]) if rope.interleaved else head.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if rope.interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1)


def turn_slices(qkv):
    """As a model does it, on the output of one projection."""
    qkv = qkv.clone()
    onchip.rope_in_place(qkv[:, :, :4], qkv[:, :, 4:6], POSITIONS)
    return qkv


ROWS, WEIGHT, HEADS = (2, 5, 72), (72,), (2, 5, 8, 64)
# Each name's function, its plain form, and the shapes of its arguments.
CASES = {
    "linear": (onchip.linear, functional.linear, [(2, 20, 72), (40, 72), (40,)]),
    "linear-vector": (onchip.linear, functional.linear, [(72,), (40, 72)]),
    "matmul": (onchip.matmul, torch.matmul, [(3, 1, 24, 72), (2, 72, 40)]),
    "matmul-bias": (onchip.matmul, lambda a, b, c: a @ b + c, [(24, 72), (72, 40), (40,)]),
    "rms_norm": (onchip.rms_norm, rms, [ROWS, WEIGHT]),
    "rms_norm-residual": (
        lambda x, w, r: onchip.rms_norm(x, w, eps=0.5, residual=r),
        lambda x, w, r: (rms(x + r, w, 0.5), x + r),
        [ROWS, WEIGHT, ROWS],
    ),
    "layer_norm": (onchip.layer_norm, layer, [ROWS, WEIGHT, WEIGHT]),
    "layer_norm-residual": (
        lambda x, w, r: onchip.layer_norm(x, w, None, residual=r),
        lambda x, w, r: (layer(x + r, w), x + r),
        [ROWS, WEIGHT, ROWS],
    ),
    "softmax": (onchip.softmax, lambda x: x.softmax(-1), [ROWS]),
    "silu": (onchip.silu, functional.silu, [ROWS]),
    "swiglu": (onchip.swiglu, lambda gate, up: functional.silu(gate) * up, [ROWS, ROWS]),
    "add": (onchip.add, torch.add, [(2, 1, 72), (5, 1)]),
    "mul": (onchip.mul, torch.mul, [ROWS, WEIGHT]),
    "rope": (lambda x: onchip.rope(x, POSITIONS), lambda x: turned(x, onchip.Rope(64)), [HEADS]),
    "rope-yarn": (
        lambda x: onchip.rope(
            x, POSITIONS, base=500, interleaved=True, scaling=YARN, rotary_dim=32
        ),
        lambda x: turned(x, onchip.Rope(32, base=500, interleaved=True, scaling=YARN)),
        [HEADS],
    ),
    "rope_in_place": (
        turn_slices,
        lambda x: torch.cat([turned(x[:, :, :6], onchip.Rope(64)), x[:, :, 6:]], 2),
        [HEADS],
    ),
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def results_and_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = as_tuple(function(*leaves))
    generator = torch.Generator().manual_seed(1)
    # Rounded so that every type holds exactly the same numbers.
    seeds = [(torch.randn(x.shape, generator=generator) * 8).round().div(8).to(x) for x in results]
    gradients = torch.autograd.grad(results, leaves, seeds)
    named = {f"out{index}": result.detach() for index, result in enumerate(results)}
    return named | {f"d_{index}": gradient for index, gradient in enumerate(gradients)}


def assert_accurate(function, plain, inputs):
    ours = results_and_gradients(function, inputs)
    exact = results_and_gradients(plain, [x.cpu().double() for x in inputs])
    rough = results_and_gradients(plain, [x.cpu() for x in inputs])
    for name, result in ours.items():
        assert (result.dtype, result.device) == (rough[name].dtype, inputs[0].device)
        assert_close_to(name, result, exact[name], rough[name])
    return ours


def arguments(name, dtype=torch.float32, device="cpu"):
    return [randn(*shape, dtype=dtype, device=device) for shape in CASES[name][2]]


@functools.cache
def compile_side_by_side():
    """A failure shows in the test that makes the same call."""

    def quantised(rows):
        w = onchip.quantize(torch.ones(40, 200, device="cuda"), "int4", 64, zero_point=True)
        both_ways(lambda x: onchip.linear(x, w), [(rows, 200)])

    def both_ways(function, shapes):
        # Or every backward pass would queue for the GPU's one autograd thread.
        with torch.autograd.set_multithreading_enabled(False):
            results_and_gradients(function, [torch.ones(shape, **bf16) for shape in shapes])

    bf16 = {"dtype": torch.bfloat16, "device": "cuda"}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for function, _, shapes in CASES.values():
            pool.submit(both_ways, function, shapes)
        for rows in (3, 40):
            pool.submit(quantised, rows)


@pytest.fixture
def gpu(torch_gpu):
    compile_side_by_side()
    return torch_gpu


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Every type costs a GPU its own kernels, and the conformance suite has tried them all."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_bfloat16(name, device):
    inputs = arguments(name, torch.bfloat16, device)
    tracked = assert_accurate(*CASES[name][:2], inputs)
    assert torch.equal(as_tuple(CASES[name][0](*inputs))[0], tracked["out0"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, dtype):
    assert_accurate(*CASES[name][:2], arguments(name, dtype))


@pytest.mark.parametrize("name", CASES)
def test_each_gradient_alone_and_second_derivatives(name):
    function, plain, _ = CASES[name]
    inputs = arguments(name)

    def derivatives(function, index, dtype):
        tensors = [x.to(dtype).detach().requires_grad_(at == index) for at, x in enumerate(inputs)]
        loss = as_tuple(function(*tensors))[0].sin().sum()
        (first,) = torch.autograd.grad(loss, tensors[index], create_graph=True)
        return first.detach(), *torch.autograd.grad(first.square().sum(), tensors[index])

    for index in range(len(inputs)):
        pairs = (
            derivatives(function, index, torch.float32),
            derivatives(plain, index, torch.float64),
        )
        for ours, exact in zip(*pairs, strict=True):
            assert (ours - exact).abs().max() <= 1e-4 * exact.abs().max()


@pytest.mark.parametrize("rows", [3, 40])
def test_quantised_weights_pass_gradients_to_x_and_the_bias(rows, device):
    w = onchip.quantize(randn(200, 40, device=device).T, "int4", 64, zero_point=True)
    exact = w.dequantize()
    assert (exact.dtype, exact.device.type, w.device[:3]) == (torch.float32, device, device[:3])
    inputs = [randn(*shape, dtype=torch.bfloat16, device=device) for shape in [(rows, 200), (40,)]]
    assert_accurate(
        lambda x, bias: onchip.linear(x, w, bias),
        lambda x, bias: functional.linear(x, exact.to(x), bias),
        inputs,
    )
    for same in (w.to("cpu"), copy.deepcopy(w)):
        assert torch.equal(same.dequantize().cpu(), exact.cpu())


def test_a_graph_keeps_its_quantised_weights():
    x, w = randn(3, 64).requires_grad_(), onchip.quantize(randn(5, 64), "int8")
    out, exact = onchip.linear(x, w), w.dequantize()
    del w
    gc.collect()
    out.sum().backward()
    torch.testing.assert_close(x.grad, exact.sum(0).expand(3, 64))


def test_no_gradient_is_lost_silently():
    x = randn(3, 64).requires_grad_()
    with pytest.warns(UserWarning, match="w.detach"):
        onchip.quantize(x, "int8")
    with pytest.raises(TypeError, match="eps requires a gradient"):
        onchip.rms_norm(x, x[0], eps=x[0, 0])
    with pytest.raises(TypeError, match="weight is a Tensor"):
        onchip.rms_norm(x.detach().numpy(), x[0])
    with pytest.raises(RuntimeError, match="leaf Variable"):
        onchip.rope_in_place(x.view(1, 3, 1, 64), randn(1, 3, 1, 64), range(3))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        onchip.silu(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


def test_turning_in_place_spoils_what_autograd_had_saved():
    q, k, scale = randn(1, 3, 2, 8), randn(1, 3, 1, 8), randn(8).requires_grad_()
    product = k * scale
    onchip.rope_in_place(q, k, range(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_mixed_types_and_a_float32_result():
    x, w = randn(20, 72, dtype=torch.bfloat16), randn(40, 72, dtype=torch.bfloat16)
    wide = functools.partial(onchip.linear, out_dtype=torch.float32)
    for function, inputs in [(wide, [x, w]), (onchip.linear, [x.float(), w])]:
        ours = results_and_gradients(function, inputs)
        exact = results_and_gradients(functional.linear, [x.float(), w.float()])
        torch.testing.assert_close(ours["out0"], exact["out0"])
        for name, tensor in zip(("d_0", "d_1"), inputs, strict=True):
            torch.testing.assert_close(ours[name], exact[name].to(tensor.dtype))


def test_autocast_converts_the_factors_of_a_product():
    x, w = randn(20, 72).requires_grad_(), randn(40, 72)
    with torch.autocast("cpu", torch.bfloat16):
        out, norm = onchip.linear(x, w), onchip.rms_norm(x, w[0])
    assert torch.equal(out, onchip.linear(x.bfloat16(), w.bfloat16()))
    assert norm.dtype == torch.autograd.grad(out.sum(), x)[0].dtype == torch.float32


@pytest.mark.parametrize("name", CASES)
def test_empty_batches(name):
    function, plain, shapes = CASES[name]
    if len(shapes[0]) < 3 or "rope" in name:
        function, plain, shapes = onchip.matmul, torch.matmul, [(3, 0), (0, 5)]
    else:
        shapes = [(0, *shape[1:]) if shape == shapes[0] else shape for shape in shapes]
    inputs = [randn(*shape) for shape in shapes]
    torch.testing.assert_close(*(results_and_gradients(f, inputs) for f in (function, plain)))


needs_operators = pytest.mark.skipif(
    not hasattr(torch.library, "register_fake"), reason="needs PyTorch 2.4"
)


@needs_operators
def test_everything_compiles_into_one_graph():
    w = onchip.quantize(randn(40, 72), "int4")

    def block(*tensors):
        rest, results = list(tensors), []
        for function, _, shapes in CASES.values():
            results += as_tuple(function(*rest[: len(shapes)]))
            rest = rest[len(shapes) :]
        return *results, onchip.linear(tensors[0], w, int8_activations=True)

    inputs = [x for name in CASES for x in arguments(name)]
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(results_and_gradients(f, inputs) for f in (compiled, block)))


@needs_operators
def test_transforms_and_meta_tensors():
    def loss(functions, x, w):
        linear, norm = functions
        return linear(norm(x, w[0]), w).sin().sum()

    x, w = randn(3, 5, 72), randn(40, 72)
    each = torch.func.vmap(torch.func.grad(loss, 2), (None, 0, None))
    pairs = (onchip.linear, onchip.rms_norm), (functional.linear, rms)
    torch.testing.assert_close(*(each(pair, x, w) for pair in pairs), atol=1e-3, rtol=1e-3)
    assert onchip.linear(x.to("meta"), w.to("meta")).shape == (3, 5, 40)


def test_a_cuda_graph_replays_a_block_on_new_inputs(gpu):
    x, w, bias = arguments("linear", torch.bfloat16, gpu)

    def block():
        return onchip.softmax(onchip.rms_norm(x, w[0])), onchip.linear(x, w, bias)

    graph, results = capture(block)
    x.copy_(x.flip(1))
    with no_waiting(gpu):
        graph.replay()
        expected = block()
    assert all(map(torch.equal, results, expected))


def test_host_arrays_go_to_a_gpu_only_when_asked(gpu):
    x, w = randn(3, 200, dtype=torch.bfloat16), randn(40, 200)
    w = onchip.quantize(w, "int4", 64, zero_point=True)
    there = w.to(gpu)
    expected = onchip.linear(x.to(gpu), there).cpu()
    for weights in (w, there):
        assert torch.equal(onchip.linear(x, weights, device=gpu), expected)
    with pytest.raises(ValueError, match=r"w is on cpu, but x is on cuda:0; move it with w.to"):
        onchip.linear(x.to(gpu), w)
    with pytest.raises(ValueError, match="w is on cuda:0, but x is on cpu"):
        onchip.linear(x, there)
    with pytest.raises(ValueError, match="b is on cpu"):
        onchip.add(x.to(gpu), x)
    with pytest.raises(TypeError, match="convert it to float32"):
        onchip.silu(x.to(gpu, torch.float64))
