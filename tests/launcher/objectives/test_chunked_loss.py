"""The chunked loss equals the model's own, or gives way to it."""

import functools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import isotrain
from isotrain.data.batches.collate import Collator
from isotrain.data.rows import IGNORE, Row
from isotrain.objectives import cross_entropy
from isotrain.objectives import products as loss_products
from isotrain.objectives.chunked import ChunkedLoss, why_not_chunked
from isotrain.objectives.cross_entropy import Head, cross_entropies, summed_cross_entropy
from isotrain.objectives.language import Auto
from isotrain.objectives.objective import model_loss
from isotrain.preflight.probes.head import proven_head
from support.reference import Meaning, assert_follows, curve_of, load_model, mean_loss, plain_loop
from support.tiny import make_rows, save_model, save_rows

BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "dropout": 0.0,
}


@pytest.fixture(scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cross_entropy, "_FEWEST_ROWS", 4)
        patch.setattr(cross_entropy, "_CHUNK_LOGITS", {"cpu": 0, "cuda": 0})
        yield


def problem(positions, labelled, vocabulary=23, width=8):
    torch.manual_seed(positions)
    targets = torch.randint(vocabulary, (positions,))
    targets[torch.randperm(positions)[labelled:]] = IGNORE
    shapes = [(positions, width), (vocabulary, width), (vocabulary,)]
    return [torch.randn(shape) for shape in shapes], targets


def plain(hidden, weight, bias, targets, labelled, head):
    logits = F.linear(hidden, weight, bias) * head.scale
    logits = torch.tanh(logits / head.cap) * head.cap if head.cap else logits
    return F.cross_entropy(logits.double(), targets, reduction="sum")


def differentiated(function, tensors, targets, head, dtype, trained=(True,) * 3, factor=0.37):
    leaves = [
        t.to(dtype, copy=True).requires_grad_(on) for t, on in zip(tensors, trained, strict=True)
    ]
    loss = function(*leaves, targets, int((targets != IGNORE).sum()), head)
    if any(trained):
        (loss * factor).backward()
    return [t if t is None else t.double() for t in (loss, *(leaf.grad for leaf in leaves))]


@settings(max_examples=40)
@given(st.integers(1, 30), st.data(), st.sampled_from([Head(), Head(0.5, 3.0)]), st.booleans())
def test_each_position_may_have_a_weight_of_its_own(small_chunks, positions, data, head, frozen):
    tensors, targets = problem(positions, data.draw(st.integers(0, positions)))
    weights, trained = torch.randn(positions), (True, not frozen, not frozen)

    def whole(hidden, weight, bias, targets, labelled, head):
        logits = head.logits(F.linear(hidden, weight, bias))
        return F.cross_entropy(logits, targets, reduction="none") @ weights

    found, expected = (
        differentiated(function, tensors, targets, head, torch.float32, trained)
        for function in (lambda *arguments: cross_entropies(*arguments) @ weights, whole)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@settings(max_examples=60)
@given(
    positions=st.integers(1, 30),
    share=st.floats(0, 1),
    head=st.builds(Head, st.sampled_from([1.0, 0.3]), st.sampled_from([0.0, 2.0])),
    trained=st.tuples(*[st.booleans()] * 3),
)
def test_chunks_give_the_plain_loss_and_gradients(small_chunks, positions, share, head, trained):
    tensors, targets = problem(positions, round(positions * share))
    actual = differentiated(summed_cross_entropy, tensors, targets, head, torch.float32, trained)
    expected = differentiated(plain, tensors, targets, head, torch.float64, trained)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("emulated", [False, True])
def test_16_bits_stay_within_their_rounding(small_chunks, monkeypatch, dtype, error, emulated):
    monkeypatch.setattr(loss_products, "emulated", lambda _: emulated)
    monkeypatch.setattr(loss_products, "_TILE_ELEMENTS", 80)
    tensors, targets = problem(4000, 4000)
    tensors = [(tensor / 2).to(dtype) for tensor in tensors]
    actual = differentiated(summed_cross_entropy, tensors, targets, Head(), dtype)
    expected = differentiated(plain, tensors, targets, Head(), torch.float64)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).norm() < error * wanted.norm()


def test_the_loss_scale_keeps_small_fp16_gradients(small_chunks):
    tensors = [torch.ones(9, 1), torch.tensor([[0.0], [0.0], [-19.0]]), torch.zeros(3)]
    targets = torch.zeros(9, dtype=torch.long)
    actual = differentiated(
        summed_cross_entropy, tensors, targets, Head(), torch.float16, factor=4096.0
    )
    expected = differentiated(plain, tensors, targets, Head(), torch.float64, factor=4096.0)
    assert actual[2][2].item() == pytest.approx(expected[2][2].item(), rel=0.01)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.elements = max([self.elements, *sizes])
        return result


def build(folder, model_type, **settings):
    return load_model(save_model(folder, model_type, **settings)).train()


def task_for(model):
    return Auto().settled(model.config, lambda: False)


def batch_for(model, rows):
    collate = Collator(0, task_for(model))
    return collate([Row(np.array(row["input_ids"]), np.array(row["labels"])) for row in rows])


@pytest.mark.parametrize(
    ("model_type", "settings", "head"),
    [
        ("llama", {"tie_word_embeddings": True}, Head()),
        ("gpt2", {}, Head()),
        ("phi", {}, Head()),
        ("t5", {}, Head()),
        ("gemma2", {"final_logit_softcapping": 0.25}, Head(cap=0.25)),
        ("cohere", {"logit_scale": 0.0625}, Head(scale=0.0625)),
        ("granite", {"logits_scaling": 8.0}, Head(scale=0.125)),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, Head(1, 0, 0.5)),
    ],
)
def test_architectures(small_chunks, tmp_path, model_type, settings, head):
    model = build(tmp_path, model_type, **settings)
    assert proven_head(model, task_for(model)) == head
    for rows in (make_rows(3), []):
        results = []
        for loss in (model_loss, ChunkedLoss(model, task_for(model), head).checked):
            model.zero_grad()
            value = loss(model, batch_for(model, rows))
            value.backward()
            results.append([value, *(parameter.grad for parameter in model.parameters())])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert why_not_chunked(model) is None, "the model must be left as it was"


def test_no_tensor_holds_all_the_logits(small_chunks, tmp_path):
    model = build(tmp_path, "llama", vocab_size=2000)
    batch = batch_for(model, make_rows(16, shortest=24))
    sizes = []
    for loss in (model_loss, ChunkedLoss(model, task_for(model), Head())):
        with Largest() as largest:
            loss(model, batch).backward()
        sizes.append(largest.elements)
    assert sizes == [16 * 24 * 2000, model.lm_head.weight.numel()]


@pytest.mark.parametrize(
    "change",
    [
        lambda logits, loss: loss + 1e-6 * logits.logsumexp(-1).square().mean(),
        lambda logits, loss: loss * 1.001,
    ],
)
def test_a_loss_with_another_term_is_found(tmp_path, monkeypatch, change):
    model = build(tmp_path, "llama")
    stock = model.loss_function

    def other(logits, **arguments):
        return change(logits, stock(logits, **arguments))

    monkeypatch.setattr(type(model), "loss_function", property(lambda _: other))
    assert "more than the cross-entropy" in proven_head(model, task_for(model))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.register_forward_hook(lambda *_: None),
        lambda model: model.register_forward_hook(lambda *_: None),
        lambda model: setattr(model, "loss_function", F.cross_entropy),
        lambda model: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head)),
        lambda model: model.lm_head.register_parameter("gain", torch.nn.Parameter(torch.ones(1))),
        lambda model: setattr(model.lm_head, "forward", types.MethodType(lambda *_: 0, model)),
        lambda model: setattr(model, "forward", functools.wraps(model.forward)(lambda: 0)),
        lambda model: setattr(model, "__class__", type("Mine", (type(model),), {})),
    ],
)
def test_what_a_plugin_may_change_is_an_obstacle(tmp_path, change):
    model = build(tmp_path, "llama")
    change(model)
    assert why_not_chunked(model)


def train(meaning, folder, *overrides):
    return isotrain.train([*meaning.overrides(), f"run.dir={folder}", *overrides])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "layout"),
    [
        (False, "parallel.zero=3 plugins.deferred_reduce.enabled=false"),
        (True, "parallel.zero=3"),
        (True, "parallel.tensor=2"),
    ],
)
def test_several_chunks_with_fillers_and_evaluation(tmp_path, tied, layout):
    # 65,537 words make chunks of 128 rows. A batch of 3 rows leaves one rank a filler.
    rows = [{**row, "labels": row["input_ids"]} for row in make_rows(3, shortest=135, longest=140)]
    for row in rows:
        row["input_ids"][1::2] = [token + 60_000 for token in row["input_ids"][1::2]]
    sizes = {"vocab_size": 2**16 + 1, "hidden_size": 8, "tie_word_embeddings": tied}
    model = save_model(tmp_path / "model", **sizes)
    data = save_rows(tmp_path / "rows.jsonl", rows)
    meaning = Meaning(model, data, steps=2, global_batch=3, optimizer="sgd", lr=0.5)
    layout += " cluster.devices=2 train.micro_batch=1 train.loss=chunked"
    result = train(meaning, tmp_path / "run", *layout.split(), f"data.eval={data}")
    assert_follows(result.dir, plain_loop(meaning))
    with torch.no_grad():
        expected = mean_loss(load_model(result.dir / "model"), rows)[0].item()
    assert result.summary["eval_loss"] == pytest.approx(expected, abs=1e-4)
    assert result.summary["layout"]["loss"] == "chunked"


@pytest.mark.slow
def test_a_stored_bias_on_the_logits_falls_back_or_is_refused(tmp_path):
    model = build(tmp_path / "model", "bart", **BART)
    assert proven_head(model, task_for(model)) == Head(), "the bias is zero in a small copy"
    model.final_logits_bias.normal_()
    model.save_pretrained(tmp_path / "model")
    rows = [{**row, "labels": row["input_ids"]} for row in make_rows(7)]
    meaning = Meaning(tmp_path / "model", save_rows(tmp_path / "rows.jsonl", rows), steps=2)
    meaning = meaning.but(optimizer="sgd", lr=0.5)
    result = train(meaning, tmp_path / "auto")
    assert_follows(result.dir, plain_loop(meaning))
    assert result.summary["layout"]["loss"] == "model"
    with pytest.raises(isotrain.IsotrainError, match="changes its logits after the output layer"):
        train(meaning, tmp_path / "chunked", "train.loss=chunked")


def test_chunked_is_refused_before_launch_beside_a_plugin_with_its_own_loss(tmp_path):
    plugin = tmp_path / "own.py"
    plugin.write_text(
        "from isotrain import hookimpl\n@hookimpl\ndef compute_loss(logits): return logits.sum()"
    )
    meaning = Meaning(save_model(tmp_path / "m"), save_rows(tmp_path / "r.jsonl", make_rows(7)))
    with pytest.raises(isotrain.UserError, match="the plugin own computes the loss"):
        train(meaning, tmp_path / "run", "train.loss=chunked", f"plugins.own.file={plugin}")
    assert not (tmp_path / "run" / "logs").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cuda_gives_the_plain_loss_and_gradients(small_chunks, dtype):
    tensors, targets = problem(300, 250)
    tensors, targets = [(t / 2).to("cuda", dtype) for t in tensors], targets.cuda()
    actual = differentiated(summed_cross_entropy, tensors, targets, Head(0.5, 3.0), dtype)
    expected = differentiated(plain, tensors, targets, Head(0.5, 3.0), torch.float64)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).norm() < 1e-2 * wanted.norm()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.zero=3", "parallel.tensor=2"])
def test_an_adapted_output_layer_sees_only_labelled_positions(tmp_path, layout):
    rows = make_rows(3)
    meaning = Meaning(save_model(tmp_path / "model"), save_rows(tmp_path / "rows.jsonl", rows))
    meaning = meaning.but(steps=2, global_batch=3, optimizer="sgd", lr=0.5)
    adapted = ["plugins.lora.enabled=true", "model.tokenizer=bytes", "model.add_tokens=[<new>]"]
    unchunked = train(meaning, tmp_path / "own", *adapted, "train.loss=model")
    ours = train(
        meaning, tmp_path / "ours", *adapted, "cluster.devices=2", layout, "train.micro_batch=1"
    )
    assert ours.summary["layout"]["loss"] == "labelled"
    assert_follows(ours.dir, curve_of(unchunked.dir))
