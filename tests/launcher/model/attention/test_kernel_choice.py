"""Long rows take the fastest of the `varlen` route's kernels that is right."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import attention as torch_attention
from transformers import AutoConfig

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.model.attention import backends, boundaries, kernels
from isotrain.preflight.host import with_micro_batch
from isotrain.preflight.probes import attention_kernel
from isotrain.preflight.probes.attention_route import check_attention
from support.reference import Meaning, assert_follows
from support.splits import reference, train
from support.tiny import make_rows, save_model, save_rows

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
MODEL = AutoConfig.for_model("llama", hidden_size=16, num_attention_heads=2, num_key_value_heads=1)


@pytest.fixture(autouse=True)
def torchs_own_kernel_afterwards():
    yield
    backends.activate(backends.FLASH)


@settings(max_examples=15)
@given(st.lists(st.integers(2, 70), min_size=1, max_size=5), st.sampled_from([None, 29]))
def test_cudnn_takes_each_long_example_at_one_of_few_lengths(lengths, window):
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, *arguments, **options):
        seen.append(query.shape[2])
        return attend(query, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for module in (backends, boundaries):
            patch.setattr(module, "LONG", 32)
        watching = SimpleNamespace(pad=backends.F.pad, scaled_dot_product_attention=watched)
        patch.setattr(backends, "F", watching)
        backends.activate(backends.CUDNN)
        check = check_attention("varlen", CUDA, torch.float16, (4, 2, 64), lengths, window=window)
    assert check.ok, check.detail
    long_ones = [] if window else [length for length in lengths if length >= 32]
    assert seen == [length + -length % (4 if length < 64 else 8) for length in long_ones]


def chosen(monkeypatch, seconds, *overrides, longest=4096, wrong=False):
    """`seconds` gives each kernel's timing. FA3 is a stand-in, and FA4's package is missing."""

    def activate():
        patch, right = pytest.MonkeyPatch(), kernels.varlen_attn
        patch.setattr(kernels, "varlen_attn", lambda *a, **k: right(*a, **k) * (1 + wrong))
        return SimpleNamespace(remove=patch.undo)

    implementations = {"FA3": activate, "FA4": lambda: __import__("a_missing_package")}
    monkeypatch.setattr(torch_attention._registry, "_FLASH_ATTENTION_IMPLS", implementations)
    monkeypatch.setattr(attention_kernel, "_seconds", lambda *_: seconds[backends.active()])
    config = with_micro_batch(compose(list(overrides)), "cuda")
    run = SimpleNamespace(config=config, attention="varlen", rank=0)
    vars(run).update(device=CUDA, dtype=torch.bfloat16, phase=print, note_once=print)
    run.description = SimpleNamespace(config=MODEL)
    attention_kernel.choose_kernel(run, longest)
    return backends.active()


def test_the_clock_chooses_among_the_kernels_that_are_right(monkeypatch):
    times = {"flash": 2.0, "cudnn": 1.1, "FA3": 1.0}
    assert chosen(monkeypatch, times) == "FA3"
    assert chosen(monkeypatch, times, wrong=True) == "cudnn"
    assert chosen(monkeypatch, {"flash": 1.05, "cudnn": 1.0, "FA3": 1.2}) == "flash"


def test_nothing_is_timed_for_short_rows_or_in_an_exact_run(monkeypatch):
    assert chosen(monkeypatch, {}, longest=2047) == "flash"
    assert chosen(monkeypatch, {}, "train.exact=true") == "flash"


def test_a_kernel_that_was_asked_for_is_refused_where_it_fails(monkeypatch):
    with pytest.raises(UserError, match=r"attention_kernel=FA4 cannot work.*a_missing_package"):
        chosen(monkeypatch, {}, "train.attention_kernel=FA4")


@pytest.mark.parametrize("kernel", ["auto", "cudnn"])
def test_long_and_short_examples_follow_the_plain_loop(tmp_path, kernel):
    rows = [*make_rows(2), *make_rows(1, shortest=2100, longest=2100), *make_rows(1, seed=1)]
    model = save_model(tmp_path / "model", max_position_embeddings=4096, num_hidden_layers=1)
    meaning = Meaning(model, save_rows(tmp_path / "rows.jsonl", rows), 2, 4, "sgd", lr=0.1)
    words = ["data.seq_len=2200", "train.precision=fp16", "train.micro_batch=4"]
    run = train(meaning, tmp_path / "run", *words, f"train.attention_kernel={kernel}")
    assert run.summary["layout"]["attention_kernel"] in (
        [kernel] if kernel != "auto" else backends.names()
    )
    assert_follows(run.dir, reference(meaning), loss=2e-3, norm=5e-3, weights=1e-3)
