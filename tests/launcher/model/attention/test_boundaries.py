"""With boundaries in place of masks, an example gets what it would get alone."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers.modeling_flash_attention_utils as flash
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from isotrain import Boundaries, Row
from isotrain.data.batches.collate import Collator
from isotrain.model.attention import kernels
from isotrain.model.attention.dispatch import with_boundaries
from isotrain.preflight.probes.attention_route import (
    check_attention,
    flash_keeps_apart,
    takes_boundaries,
)

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64, "pad_token_id": 0}
MODELS = {
    "llama": ("llama", "sdpa", {}),
    "window": ("mistral", "sdpa", {"sliding_window": 4}),
    "capped": ("gemma2", "eager", {"sliding_window": 4}),
    "chunks": (
        "llama4_text",
        "sdpa",
        {"attention_chunk_size": 5, "intermediate_size_mlp": 40, "num_local_experts": 2},
    ),
}
rows_of_examples = st.lists(
    st.lists(st.integers(1, 11), min_size=1, max_size=3), min_size=1, max_size=3
)


@functools.cache
def model_of(name, device=CPU):
    kind, attention, more = MODELS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **more, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(device).eval()


def batch_of(segments):
    rows = []
    for number, lengths in enumerate(segments):
        ids = (3 + number + 5 * np.arange(sum(lengths))) % 64
        rows.append(Row(ids, ids, tuple(lengths)))
    return Collator(0)(rows)


def assert_as_alone(model, forward, batch):
    logits = forward(**batch.inputs, use_cache=False).logits
    ours, alone = [], []
    for ids, row, lengths in zip(batch.inputs["input_ids"], logits, batch.segments, strict=True):
        ours.append(row[: sum(lengths)])
        alone += [model(example[None]).logits[0] for example in ids[: sum(lengths)].split(lengths)]
    ours, alone = torch.cat(ours), torch.cat(alone)
    torch.testing.assert_close(ours, alone, atol=1e-4, rtol=0)
    weight = model.get_input_embeddings().weight
    if torch.is_grad_enabled():
        gradients = (torch.autograd.grad(each.sin().sum(), weight) for each in (ours, alone))
        torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "route", ["by_example", pytest.param("varlen", marks=pytest.mark.soft_gpu)]
)
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=12)
@given(segments=rows_of_examples)
def test_examples_stay_apart(name, route, segments):
    device = CUDA if route == "varlen" else CPU
    model, batch = model_of(name, device), batch_of(segments).to(device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFT_CUDA_FP32_FLASH", "1")
        patch.setattr(kernels, "_FEWEST_QUERIES", 1)  # so that a window makes several blocks
        assert_as_alone(model, with_boundaries(model, batch, route), batch)


@pytest.mark.soft_gpu
def test_varlen_works_where_torch_cannot_share_keys(monkeypatch, fp32_flash):
    monkeypatch.setattr(kernels, "_GROUPS_KEYS", False)
    assert check_attention("varlen", CUDA, torch.float32, (4, 2, 8), window=9).ok


@pytest.mark.gpu
def test_a_wrong_kernel_fails_its_check(monkeypatch):
    right = kernels.varlen_attn
    monkeypatch.setattr(
        kernels, "varlen_attn", lambda *a, **k: right(*a, **k | {"window_size": (99, 0)})
    )
    check = check_attention("varlen", CUDA, torch.bfloat16, (4, 2, 8))
    assert not check.ok and "from the plain path's" in check.detail


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(
    ("name", "segments"), [("llama", [[100] * 20]), ("capped", [[100] * 20]), ("window", [[2000]])]
)
def test_no_tensor_is_as_large_as_a_row_squared(name, segments):
    model, batch, largest = model_of(name), batch_of(segments), {}
    for route in ("mask", "by_example"):
        with torch.no_grad(), Largest() as watch:
            with_boundaries(model, batch, route)(**batch.inputs, use_cache=False)
        largest[route] = watch.elements
    assert largest["mask"] >= 2000**2 > 20 * largest["by_example"]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 10))
def test_the_earliest_token_seen_is_that_of_the_square_mask(lengths, window):
    blocks = [torch.ones(n, n).tril().triu(1 - window) for n in lengths]
    found = Boundaries(1, tuple(lengths), CPU).windowed(window).earliest
    assert found.tolist() == torch.block_diag(*blocks).argmax(1).tolist()


def test_boundaries_follow_the_inputs_that_a_plugin_leaves():
    batch = batch_of([[2, 3], [4]])
    assert batch.example_lengths == (2, 3, 4, 1)

    def changed(**inputs):
        return replace(batch, inputs=batch.inputs | inputs).example_lengths

    assert changed(position_ids=torch.tensor([[7, 8, 9, 0, 1]])) == (3, 2, 3, 2)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]])
    assert changed(attention_mask=mask) == (5, 5)
    assert changed(attention_mask=mask.flip(1)) is None


def test_a_model_that_reads_its_masks_fails_the_probe():
    config = AutoConfig.for_model(
        "falcon",
        hidden_size=32,
        num_hidden_layers=1,
        alibi=True,
        num_attention_heads=4,
        vocab_size=64,
    )
    assert takes_boundaries(model_of("window")).ok
    assert not takes_boundaries(AutoModelForCausalLM.from_config(config).eval()).ok


@pytest.fixture
def flash_stand_ins(monkeypatch):
    """transformers' own flash wrapper, around plain arithmetic for its two kernels."""

    def dense(*inputs, **_):
        by_head = (tensor.transpose(1, 2) for tensor in inputs)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)

    def varlen(*inputs, cu_seqlens_q, **_):
        parts = (tensor[None].split(cu_seqlens_q.diff().tolist(), 1) for tensor in inputs)
        return torch.cat([dense(*example)[0] for example in zip(*parts, strict=True)])

    functions = (dense, varlen, None, None, None), (lambda **_: {}, None)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: functions)
    monkeypatch.setattr(
        "transformers.integrations.flash_attention.get_target_dtype", lambda *_: None
    )

    def switch(model, name):
        model.config._attn_implementation = name

    monkeypatch.setattr(type(model_of("llama")), "set_attn_implementation", switch)


@torch.no_grad()
def test_flash_attention_keeps_examples_apart_in_several_rows(flash_stand_ins):
    plain, batch = model_of("llama"), batch_of([[5, 7], [3, 4, 2]])
    model = model_of.__wrapped__("llama")
    model.set_attn_implementation("flash_attention_2")
    assert_as_alone(plain, with_boundaries(model, batch, "flash"), batch)
    with pytest.raises(AssertionError):  # as transformers does it unaided
        assert_as_alone(plain, model, batch)


def test_a_model_that_drops_the_boundaries_is_found_out(flash_stand_ins):
    model = model_of.__wrapped__("llama")
    assert flash_keeps_apart(model, "flash_attention_2", CPU, torch.float16).ok
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"cu_seq_lens_q": None}), with_kwargs=True
        )
    assert not flash_keeps_apart(model, "flash_attention_2", CPU, torch.float16).ok


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("route", ["by_example", "varlen"])
@pytest.mark.parametrize("window", [None, 29])
def test_the_kernels_on_a_gpu(route, dtype, window):
    check = check_attention(route, CUDA, dtype, window=window)
    assert check.ok, check.detail
