"""Dropout and a mixture's balance loss give an example what it would get alone."""

import itertools
import shutil

import pytest
import torch

from isotrain.model.dropout.masks import Masks, Share, kept
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.families import DEEPSEEK, family
from support.faults import local_plugin
from support.reference import load_model, read_metrics
from support.tiny import make_rows, save_model, save_rows

DATA, _, ZERO_3, TENSOR, PIPELINE = LAYOUTS
SEQUENCE = f"{TENSOR} parallel.sequence=true"
CPU = torch.device("cpu")
RECOMPUTE = "plugins.recompute.enabled=true"
GPT2 = "model.config.model_type=gpt2"  # Its three rates are 0.1.
T5 = "model.config.model_type=t5 model.config.d_ff=64 model.config.d_kv=8"
LORA = "plugins.lora.enabled=true plugins.lora.dropout=0.1"
LLAMA = f"{LORA} model.config.attention_dropout=0.1"
MIXTURE = family("mixtral", "num_local_experts=4")
BALANCED = f"{MIXTURE} model.config.output_router_logits=true model.config.router_aux_loss_coef=0.5"
WITH_SHARED_EXPERT = family(
    *("qwen2_moe", "num_experts=6", "num_experts_per_tok=2", "moe_intermediate_size=16"),
    "shared_expert_intermediate_size=16",
)
WINDOWED = family("mistral", "sliding_window=4")
PACKED = "data.pack=true data.seq_len=64 train.global_batch=3"


def mask(example=1, place=2, rate=0.1, tokens=512, features=512):
    words = Masks([example << 40], [[tokens]], tokens, CPU).of_features(
        torch.Size((1, tokens, features)), place << 40, Share()
    )
    return kept(words, rate)[0].double()


def attention_mask():
    words = Masks([1 << 40], [[256]], 256, CPU).of_attention(
        torch.Size((1, 4, 256, 256)), 3 << 40, Share(), None
    )
    return kept(words, 0.1)[0].double()


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs()


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_the_share_of_dropped_values_is_the_rate(rate):
    drawn, spread = mask(rate=rate), (rate * (1 - rate) / 512) ** 0.5
    assert 1 - drawn.mean() == pytest.approx(rate, abs=4 * spread / 512**0.5)
    for dimension in (0, 1):  # Each token and each feature varies as independent draws would.
        assert drawn.mean(dimension).std() == pytest.approx(spread, rel=0.15)


def test_masks_are_independent():
    drawn, heads = mask(), attention_mask()
    others = [mask(example=2), mask(place=3), drawn.T, drawn.roll(1, 0), drawn.roll(1, 1)]
    assert all(correlation(drawn, other) < 4 / 512 for other in others)
    assert all(correlation(*pair) < 4 / 256 for pair in itertools.combinations(heads, 2))
    assert heads.mean() == pytest.approx(0.9, abs=0.003)
    for between in (torch.corrcoef(drawn), torch.corrcoef(drawn.T)):
        apart = between[~torch.eye(512, dtype=torch.bool)]
        assert apart.std() == pytest.approx(512**-0.5, rel=0.05) and apart.abs().max() < 0.3
    corners = (drawn - 0.9) * (drawn.roll(1, 0) - 0.9)
    assert correlation(corners, corners.roll(1, 1)) < 4 / 512


def test_the_masks_never_change():
    """A stored run must go on with the masks that it would have had."""
    assert mask(rate=0.5, tokens=2, features=8).int().tolist() == [
        [1, 1, 0, 0, 1, 0, 1, 1],
        [1, 0, 1, 1, 0, 0, 0, 1],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (GPT2, [f"{ZERO_3} {RECOMPUTE}", f"{PIPELINE} {PACKED} {RECOMPUTE}"]),
        (
            f"{GPT2} model.attention=eager",
            [f"{PACKED} {RECOMPUTE} plugins.recompute.scope=attention"],
        ),
        (T5, [f"{DATA} {RECOMPUTE}"]),
        (LLAMA, [TENSOR, f"{SEQUENCE} {RECOMPUTE}", PIPELINE]),
        (f"{LLAMA} {WINDOWED}", [TENSOR]),
        (f"{LLAMA} {PACKED} train.packed_attention=mask", [DATA]),
        ("model.config.model_type=opt model.config.ffn_dim=64", [RECOMPUTE]),
        (f"{BALANCED} {LORA}", [f"{ZERO_3} {RECOMPUTE}"]),
        (f"{BALANCED} {PACKED}", [TENSOR, "train.loss=model"]),
        (BALANCED, [SEQUENCE, f"{SEQUENCE} {PIPELINE} cluster.devices=4 {RECOMPUTE}"]),
        (
            f"{BALANCED} model.config.num_hidden_layers=3",
            [f"cluster.devices=3 parallel.pipeline=3 {RECOMPUTE}", f"{PIPELINE} cluster.devices=4"],
        ),
        (f"{WITH_SHARED_EXPERT} {LORA}", [SEQUENCE]),
        (f"{DEEPSEEK} {LORA} model.config.attention_dropout=0.1", [PACKED]),
    ],
    ids=[
        "gpt2",
        "gpt2 with eager attention",
        "t5",
        "llama with lora",
        "a sliding window",
        "packed rows with masks",
        "opt",
        "aux loss with lora",
        "aux loss in packed rows",
        "aux loss by sequence",
        "aux loss over three stages",
        "a shared expert",
        "deepseek",
    ],
)
def test_it_follows_the_plain_loop(model, layouts):
    results = check_layouts(*model.split(), "train.micro_batch=3", layouts=layouts)
    assert set(results.values()) == {"matches"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_layers_draw_the_same_masks():
    one_shape = "model.config.num_hidden_layers=1 train.micro_batch=7 train.compile=true"
    assert check_layouts(GPT2, layouts=[one_shape]) == {one_shape: "matches"}


@pytest.mark.slow
def test_generating_leaves_the_balance_loss_as_it_was():
    job = [*BALANCED.split(), "eval.every=1"]
    scored, plain = (read_metrics(tiny_run(*job, *x).dir) for x in (["eval.metrics=[chrf]"], []))
    assert all("eval_chrf" in line for line in scored)
    assert [line["loss"] for line in scored] == [line["loss"] for line in plain]


@pytest.mark.slow
def test_each_step_module_and_example_drops_other_values(tmp_path):
    watcher = """
        @hookimpl
        def before_training(run):
            def keep(module, arguments, output):
                if module.training:
                    scales = (output / arguments[0])[:, :4].flatten(1)
                    run.state("watcher").setdefault("seen", []).extend(scales.tolist())

            for module in run.model.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.register_forward_hook(keep)

        @hookimpl
        def report(run):
            return run.state("watcher")
    """
    words = (
        *T5.split(),
        *local_plugin(tmp_path, "watcher", watcher),
        "model.config.dropout_rate=0.5",
    )
    rows = save_rows(tmp_path / "same.jsonl", [{"source": "abcd", "target": "abcd"}] * 7)
    run = tiny_run(*words, f"data.train={rows}", "model.config.dense_act_fn=gelu")
    seen = run.summary["plugins"]["watcher"]["seen"]
    assert len(seen) > 200 and len(set(map(str, seen))) == len(seen)
    assert {value for line in seen for value in line} - {None} == {0.0, 2.0}


@pytest.mark.slow
def test_the_balance_loss_is_that_of_transformers_at_a_micro_batch_of_1(tmp_path):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "initializer_range": 0.2}
    folder, rows = save_model(tmp_path / "model", "mixtral", **settings), make_rows(7)
    words = (f"model.name={folder}", f"data.train={save_rows(tmp_path / 'rows.jsonl', rows)}")
    model, total, tokens = load_model(folder).train(), 0, 0
    for row in rows:
        count = sum(label != -100 for label in row["labels"][1:])
        loss = model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss
        total, tokens = total + loss * count, tokens + count
    (total / tokens).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    new = read_metrics(tiny_run(*words, "train.micro_batch=7").dir)[0]
    assert new["loss"] == pytest.approx(total.item() / tokens, abs=1e-5)
    assert new["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.gpu
def test_verify_keeps_eager_attention_for_its_dropout_on_a_gpu():
    layout = "model.attention=eager"
    assert check_layouts(GPT2, layouts=[layout]) == {layout: "matches"}
