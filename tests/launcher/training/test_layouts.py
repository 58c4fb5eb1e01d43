"""Every data-parallel layout follows the plain PyTorch loop."""

import functools

import pytest
import torch

import isotrain
from support.reference import Meaning, assert_follows, assert_identical, curve_of, plain_loop
from support.tiny import make_rows, save_model, save_rows

reference = functools.cache(plain_loop)
SGD = {"optimizer": "sgd", "lr": 0.5}


@pytest.fixture(scope="module")
def meanings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    # 16 rows in batches of 7 end each epoch with 2, which is fewer than 3 ranks.
    data = save_rows(folder / "rows.jsonl", make_rows(16))
    models = {
        "untied": save_model(folder / "untied"),
        "tied": save_model(folder / "tied", tie_word_embeddings=True),
        "gpt2": save_model(folder / "gpt2", "gpt2"),
    }
    return {name: Meaning(model, data, steps=5) for name, model in models.items()}


def train(meaning, folder, layout):
    return isotrain.train([*meaning.overrides(), f"run.dir={folder}", *layout.split()]).dir


def stock(layout):
    """The layout on DeepSpeed's own reduction, which the plugin's tests leave out."""
    return f"{layout} plugins.deferred_reduce.enabled=false"


@pytest.mark.parametrize(
    ("model", "changes", "ranks", "zero", "micro_batch"),
    [
        ("untied", {}, 1, 0, 7),
        ("tied", SGD, 2, 0, 1),
        ("gpt2", {}, 3, 0, 2),
        ("gpt2", SGD, 1, 1, 3),
        ("tied", {}, 2, 1, 4),
        ("untied", SGD, 3, 1, 1),
        ("tied", {}, 1, 2, 2),
        ("untied", SGD | {"clip": None}, 2, 2, 1),
        ("gpt2", {}, 3, 2, 2),
        ("untied", SGD, 1, 3, 1),
        ("gpt2", SGD, 2, 3, 3),
        ("tied", {}, 3, 3, 2),
    ],
)
def test_layout_follows_the_plain_loop(
    meanings, tmp_path, model, changes, ranks, zero, micro_batch
):
    meaning = meanings[model].but(**changes)
    expected = reference(meaning)
    assert min(expected.norms) > 0.5, "clipping must be active where it is on"
    layout = f"cluster.devices={ranks} parallel.zero={zero} train.micro_batch={micro_batch}"
    assert_follows(train(meaning, tmp_path, stock(layout)), expected)


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.zero=1 parallel.offload=optimizer",
        "parallel.zero=2 parallel.offload=optimizer",
        "parallel.zero=3 parallel.offload=all",
        "parallel.zero=3 parallel.offload=parameters",
        "parallel.zero=3 deepspeed.zero_optimization.stage3_param_persistence_threshold=0",
        "plugins.host_split.enabled=false",
    ],
)
def test_options_keep_every_micro_batch(meanings, tmp_path, layout):
    meaning = meanings["untied"].but(**SGD)
    folder = train(meaning, tmp_path, stock(f"cluster.devices=2 train.micro_batch=1 {layout}"))
    assert_follows(folder, reference(meaning))


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_bf16_follows_to_its_own_rounding(meanings, tmp_path, zero):
    meaning = meanings["untied"]
    folder = train(
        meaning, tmp_path, stock(f"train.precision=bf16 cluster.devices=2 parallel.zero={zero}")
    )
    # bf16 keeps 8 bits: the exported norm weights, near 1, are themselves rounded by 4e-3.
    assert_follows(folder, reference(meaning), loss=5e-3, norm=1e-2, weights=8e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_repeated_batch_at_rate_zero_keeps_its_norm(meanings, tmp_path, precision):
    meaning = meanings["tied"].but(lr=0.0, global_batch=16)
    curve = curve_of(train(meaning, tmp_path, f"train.precision={precision} cluster.devices=2"))
    assert len(set(curve.norms)) == len(set(curve.losses)) == 1


def test_short_rows_get_no_extra_weight(meanings, tmp_path):
    rows = [*make_rows(1, shortest=11, longest=11), *make_rows(1, shortest=101, longest=101)]
    data = save_rows(tmp_path / "two.jsonl", [{**row, "labels": row["input_ids"]} for row in rows])
    meaning = meanings["untied"].but(data=data, global_batch=2, steps=1, **SGD)
    assert reference(meaning).tokens == [110]
    for number, layout in enumerate(
        ["train.micro_batch=1", "train.micro_batch=2", "cluster.devices=2"]
    ):
        assert_follows(train(meaning, tmp_path / str(number), layout), reference(meaning))


def test_random_weights_and_shuffled_rows_do_not_depend_on_the_layout(meanings, tmp_path):
    meaning, scratch = meanings["gpt2"], "model.pretrained=false data.shuffle=true train.seed=5"
    alone = curve_of(train(meaning, tmp_path / "alone", scratch))
    assert_follows(
        train(meaning, tmp_path / "z3", f"{scratch} cluster.devices=3 parallel.zero=3"), alone
    )
    assert alone.tokens != reference(meaning).tokens
    assert not torch.allclose(
        alone.weights["lm_head.weight"], reference(meaning).weights["lm_head.weight"], atol=0.02
    )


def test_the_saved_config_repeats_a_run_bit_for_bit(meanings, tmp_path):
    first = train(
        meanings["gpt2"],
        tmp_path / "first",
        "cluster.devices=2 parallel.zero=2 model.config.resid_pdrop=0.1",
    )
    again = isotrain.train([f"recipe={first / 'config.yaml'}", f"run.dir={tmp_path / 'again'}"])
    assert_identical(again.dir, first)


@pytest.mark.gpu
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_follows_the_plain_loop(meanings, tmp_path, zero, precision):
    meaning, ranks = meanings["tied"], min(2, torch.cuda.device_count())
    folder = train(
        meaning,
        tmp_path,
        f"train.precision={precision} cluster.devices={ranks} parallel.zero={zero}",
    )
    rounding = {} if precision == "fp32" else {"loss": 5e-3, "norm": 1e-2, "weights": 8e-3}
    assert_follows(folder, reference(meaning), **rounding)
