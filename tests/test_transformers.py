"""Tiny random models with ``attn_implementation="onchip"``, against transformers' eager code."""

import copy

import pytest

torch = pytest.importorskip("torch", minversion="2.4")
transformers = pytest.importorskip("transformers", minversion="4.55")

import onchip
from onchip.transformers import _layer, _masks
from reference import capture

onchip.transformers.register()
# The tests keep to the names that older releases have too.
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

# Float32 heads of 64, and a window shorter than the text.
DECODER = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MODELS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 5},
    # Its layers drop a collator's offsets.
    "stablelm": DECODER | {"head_dim": 64, "hidden_size": 256},
    "gemma2": DECODER
    | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 30},
    "gpt_oss": DECODER
    | {
        "sliding_window": 5,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
    "bert": DECODER | {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.1},
    "t5": {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
    # It applies its mask itself, and never calls an attention function.
    "bloom": {"vocab_size": 50, "hidden_size": 16, "n_layer": 1, "n_head": 2},
}
LENGTH = 20


def pair(name, device="cpu", **changes):
    """One model twice: with eager attention, and with onchip's."""
    if name == "bert" and transformers.__version__ < "5":
        pytest.skip("BERT takes a registered attention only from transformers 5 on")
    auto = transformers.AutoModel if name in ("bert", "t5") else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(name, **MODELS[name] | changes)
    models = []
    for implementation in ("eager", "onchip"):
        torch.manual_seed(0)
        model = auto.from_config(copy.deepcopy(config), attn_implementation=implementation)
        models.append(model.to(device).eval())
    return models


def text(device="cpu", padding=None):
    tokens = torch.randint(2, 50, (3, LENGTH), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": tokens}
    if padding == "packed":
        rows = [(LENGTH,), (7, 13), (1, 16, 3)]
        positions = [torch.cat([torch.arange(length) for length in row]) for row in rows]
        inputs["position_ids"] = torch.stack(positions)
    elif padding:
        mask = torch.arange(LENGTH) >= torch.tensor([[0], [3], [11]])
        inputs["attention_mask"] = (mask if padding == "left" else mask.flip(1)).long()
    return {name: x.to(device) for name, x in inputs.items()}


def results(model, inputs):
    """The output at the real tokens, and the gradient of every weight."""
    out = model(**inputs, use_cache=False)[0]
    if "attention_mask" in inputs:
        out = out[inputs["attention_mask"].bool()]
    loss = (out * torch.arange(out.numel()).view(out.shape).sin().to(out)).mean()
    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return {"out": out.detach(), **dict(zip(weights, gradients, strict=True))}


def assert_agree(found, expected):
    largest = max(x.abs().max() for name, x in expected.items() if name != "out" and x is not None)
    for name, x in expected.items():
        if x is not None:
            allowed = 2e-4 * x.abs().max() + 1e-6 * largest
            assert (found[name] - x).abs().max() <= allowed, name


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call that reaches onchip."""
    seen = []

    def spy(*tensors, **keywords):
        seen.append(keywords)
        return onchip.attention(*tensors, **keywords)

    monkeypatch.setattr(_layer, "attention", spy)
    return seen


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "mistral", "bert"])
def test_a_padded_batch_matches_eager_with_no_full_mask(device, name, calls):
    inputs = text(device, "right" if name == "bert" else "left")
    eager, ours = pair(name, device)
    assert_agree(results(ours, inputs), results(eager, inputs))
    assert [(call["mask"].shape, call["bias"]) for call in calls] == [((3, 1, 1, LENGTH), None)] * 2


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "bert"])
def test_a_batch_with_no_padding_needs_no_mask(name, calls):
    inputs = text() | {"attention_mask": torch.ones(3, LENGTH)}
    eager, ours = pair(name)
    assert_agree(results(ours, inputs), results(eager, inputs))
    assert all(call["mask"] is None and call["bias"] is None for call in calls)


def test_position_ids_keep_packed_sequences_apart(device, calls):
    inputs = text(device, "packed")
    eager, ours = pair("mistral", device)
    assert_agree(results(ours, inputs), results(eager, inputs))
    assert calls[0]["cu_seqlens_q"].tolist() == [0, 20, 27, 40, 41, 57, 60]


@pytest.mark.skipif(transformers.__version__ < "5", reason="older layers pass on less")
@pytest.mark.parametrize("name", ["mistral", "stablelm"])
def test_they_do_with_a_cache_too(device, name):
    inputs = text(device, "packed")
    eager, ours = pair(name, device)
    found, expected = ours(**inputs, use_cache=True), eager(**inputs, use_cache=False)
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-4, rtol=2e-4)


@pytest.mark.skipif(transformers.__version__ < "5", reason="older masks are not read when compiled")
def test_compiled_code_refuses_packed_rows_with_a_cache():
    eager, ours = pair("llama", num_hidden_layers=1)
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="eager")
    inputs = text() | {"position_ids": torch.arange(LENGTH).repeat(3, 1), "use_cache": True}
    torch.testing.assert_close(ours(**inputs).logits, eager(**inputs).logits, atol=2e-4, rtol=2e-4)
    with pytest.raises(RuntimeError, match="only with use_cache=False"):
        ours(**text(padding="packed"), use_cache=True)


@pytest.mark.parametrize("masked", [False, True])
def test_a_collators_offsets_keep_them_apart_too(masked):
    eager, ours = pair("gpt_oss")
    inputs = {name: x[2:] for name, x in text(padding="packed").items()}
    offsets = torch.tensor([0, 1, 17, 20], dtype=torch.int32)
    given = inputs | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if masked:
        given["attention_mask"] = torch.arange(LENGTH)[None] < 19
    parts = [eager(part).logits for part in inputs["input_ids"].split([1, 16, 3], 1)]
    found = ours(**given, use_cache=True).logits
    torch.testing.assert_close(found[:, :19], torch.cat(parts, 1)[:, :19], atol=1e-4, rtol=1e-4)


def assert_generates_alike(name, device, **options):
    options |= {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    inputs = text(device, "left")
    expected, found = (model.generate(**inputs, **options) for model in pair(name, device))
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-4, rtol=2e-4)


def test_generating_from_a_left_padded_batch(device):
    assert_generates_alike("mistral", device)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generating_with_a_static_cache(name):
    assert_generates_alike(name, "cpu", cache_implementation="static")


def test_generating_with_a_static_cache_compiles_into_cuda_graphs(torch_cuda):
    eager, ours = pair("llama", "cuda", num_hidden_layers=1)
    options = text("cuda", "left") | {"max_new_tokens": 6}
    found = ours.generate(**options, cache_implementation="static")
    assert torch.equal(found, eager.generate(**options))


@pytest.fixture
def record(device, monkeypatch):
    """Gives what repeats a call: a replay, or on the CPU a call that is told it is captured."""

    def on_gpu(work):
        graph, found = capture(work)
        return lambda: graph.replay() or found

    def on_cpu(work):
        def repeat():
            with monkeypatch.context() as patch:
                patch.setattr(_masks, "_is_capturing", lambda tensor: True)
                for name in ("nonzero", "__int__"):
                    patch.setattr(torch.Tensor, name, lambda x: pytest.fail("it was read back"))
                return work()

        return repeat

    with torch.no_grad():
        yield on_gpu if device == "cuda" else on_cpu


@pytest.mark.skipif(transformers.__version__ < "5", reason="older masks read tensors back")
def test_a_captured_model_follows_new_position_ids(device, record):
    eager, ours = pair("mistral", device)
    inputs = text(device, "packed")
    replay = record(lambda: ours(**inputs, use_cache=False).logits)
    for positions in (inputs["position_ids"].flip(0), torch.arange(LENGTH)):
        inputs["position_ids"].copy_(positions)
        expected = eager(**inputs, use_cache=False).logits
        torch.testing.assert_close(replay(), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.skipif(transformers.__version__ < "5.17", reason="older caches count on the host")
def test_a_captured_step_of_several_tokens_follows_a_static_cache(device, record):
    eager, ours = pair("llama", device)
    tokens, cache = (
        text(device)["input_ids"],
        transformers.StaticCache(ours.config, max_cache_len=32),
    )
    new, positions = tokens[:, :4].clone(), torch.arange(4, device=device)[None]
    replay = record(lambda: ours(new, position_ids=positions, past_key_values=cache).logits)
    cache.reset()
    ours(tokens[:, :8], past_key_values=cache)
    for start in (8, 12, 16):
        new.copy_(tokens[:, start : start + 4])
        positions.copy_(torch.arange(start, start + 4))
        expected = eager(tokens).logits[:, start : start + 4]
        torch.testing.assert_close(replay(), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_chunks(static):
    inputs, logits = text(padding="left"), []
    for model in pair("gemma2"):
        cache = transformers.StaticCache(model.config, max_cache_len=32) if static else None
        for end in (3, 14, LENGTH):
            start = 0 if cache is None else int(cache.get_seq_length())
            chunk = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
            result = model(*chunk, past_key_values=cache, use_cache=True)
            cache = result.past_key_values
        logits.append(result.logits)
    torch.testing.assert_close(*logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", ["t5", "bloom"])
def test_models_with_biases_or_attention_of_their_own(name):
    inputs = text(padding="right")
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"].flip(0)
    eager, ours = pair(name)
    assert_agree(results(ours, inputs), results(eager, inputs))


def test_a_callers_own_full_mask(device):
    visible = torch.rand(3, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) > 0.5
    mask = torch.where(visible, 0, torch.finfo(torch.float32).min).to(device)
    logits = [model(**text(device), attention_mask=mask).logits for model in pair("llama", device)]
    torch.testing.assert_close(*logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant, calls):
    _, model = pair("llama", attention_dropout=0.5)
    inputs, gradients = text(padding="left"), []
    for _ in range(2):
        torch.manual_seed(0)
        model.train().zero_grad()
        model(**inputs, use_cache=False).logits.square().mean().backward()
        gradients.append([weight.grad for weight in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*gradients)
    assert [(call["dropout"], call["causal"]) for call in calls] == [(0.5, True)] * 6


@pytest.mark.skipif(transformers.__version__ < "5", reason="older masks are not read when compiled")
@pytest.mark.parametrize(("padding", "part"), [("packed", ""), ("left", "model.layers.0")])
def test_a_model_or_a_layer_compiles_whole_with_no_full_mask(padding, part):
    graphs = []
    eager, ours = pair("mistral", num_hidden_layers=1)
    torch.compiler.reset()
    ours.get_submodule(part).compile(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    inputs = text(padding=padding)
    for _ in range(2):
        assert_agree(results(ours, inputs), results(eager, inputs))
    assert len(graphs) == 1
    operator = torch.ops.onchip.attention.default
    (call,) = [node for node in graphs[0].graph.nodes if node.target is operator]
    names = [argument.name for argument in operator._schema.arguments]
    found = dict(zip(names, call.args, strict=True))
    assert (found["bias"], found["causal"], found["window_left"]) == (None, True, 4)


def test_a_mask_that_is_changed_in_place_or_not_understood_is_still_honoured():
    utilities = transformers.masking_utils
    sizes = {"batch_size": 2, "kv_length": 9, "q_length": 9, "dtype": torch.float32}
    if transformers.__version__ < "5":
        sizes["cache_position"] = torch.arange(9)
    q, k, v = torch.randn(3, 2, 2, 9, 8)
    groups = torch.tensor([[0, 0, 1, 1, 0, 0, 2, 2, 2]] * 2)
    for function in (
        utilities.chunked_causal_mask_function(4, torch.tensor([0, 2])),
        utilities.or_masks(utilities.causal_mask_function, lambda b, h, q, k: k == q + 2),
        utilities.packed_sequence_mask_function(groups),
        utilities.causal_mask_function,
    ):
        expected, mask = (
            make(**sizes, mask_function=function)
            for make in (utilities.eager_mask, _masks.make_mask)
        )
        if function is utilities.causal_mask_function:
            expected = expected.clone()
            expected[..., 1] = mask[..., 1] = 3.0
        out, _ = _layer.attend(None, q, k, v, mask)
        reference = torch.nn.functional.scaled_dot_product_attention(q, k, v, expected)
        torch.testing.assert_close(out.transpose(1, 2), reference)


def test_moving_or_casting_a_mask_does_not_build_it():
    sizes = {"batch_size": 2, "kv_length": 9, "q_length": 9, "cache_position": torch.arange(9)}
    mask = _masks.make_mask(**sizes, dtype=torch.float32).to("cpu", non_blocking=True).detach()
    mask.requires_grad = False
    assert torch.is_floating_point(mask)
    narrow = mask.to(torch.bfloat16)
    assert narrow.onchip_pattern.right == 0
    assert torch.equal(narrow == 0, torch.ones(2, 1, 9, 9, dtype=torch.bool).tril())
    with pytest.raises(onchip.UnsupportedError, match="for booleans"):
        mask.logical_not()


def test_a_sink_for_each_query():
    (q, k, v), sinks = torch.randn(3, 2, 2, 9, 8), torch.randn(2, 2, 9, 1)
    weights = torch.cat([q @ k.mT, sinks], -1).softmax(-1)[..., :-1]
    out, _ = _layer.attend(None, q, k, v, None, scaling=1.0, sinks=sinks)
    torch.testing.assert_close(out.transpose(1, 2), weights @ v)


def test_weights_cannot_be_asked_for():
    with pytest.raises(onchip.UnsupportedError, match="output_attentions is set"):
        pair("llama")[1](**text(), output_attentions=True)
