"""`tiled_mlp` and `recompute.offload` save memory on long rows, and change no result."""

import pytest
import torch

from isotrain import UserError
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from isotrain_plugins.tiled_mlp.tiling import dense_mlps
from support.families import family
from support.planning import LLAMA_8B, config_only, plan_of
from support.reference import Meaning, assert_follows
from support.splits import reference, skeleton, train
from support.tiny import make_rows, save_model, save_rows

_, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
TILED = "plugins.tiled_mlp.enabled=true plugins.tiled_mlp.tokens=11"
RECOMPUTE = "plugins.recompute.enabled=true"
OFFLOAD = f"{RECOMPUTE} plugins.recompute.offload=true"
LORA = "plugins.lora.enabled=true plugins.lora.dropout=0.1"
CONTEXT = "cluster.devices=2 parallel.context=2"


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("llama", {"LlamaMLP"}),
        ("gpt2", {"GPT2MLP"}),
        ("phi3", {"Phi3MLP"}),
        ("t5", {"T5DenseActDense"}),
        ("qwen2_moe", {"Qwen2MoeMLP"}),  # Only its shared expert is dense.
        ("mixtral", set()),
    ],
)
def test_mlps_are_found_by_their_structure(model, names):
    assert {type(mlp).__name__ for mlp in dense_mlps(skeleton(model)[0])} == names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("", [f"{ZERO_3} {RECOMPUTE}", ZERO_2, PIPELINE]),
        (LORA, [f"{TENSOR} {RECOMPUTE}", CONTEXT, f"{ZERO_3} plugins.lora.targets=[mlp.*]"]),
        ("model.config.model_type=gpt2 data.pack=true data.seq_len=64", [RECOMPUTE]),
        ("model.config.model_type=t5 model.config.d_ff=64 model.config.d_kv=8", [ZERO_3]),
        (f"{LORA} plugins.nf4.enabled=true", [OFFLOAD]),
    ],
    ids=["llama", "lora", "gpt2", "t5", "qlora"],
)
def test_tiles_follow_the_plain_loop_with_the_same_dropout(model, layouts):
    tiled = [f"{TILED} {layout}" for layout in layouts]
    assert set(check_layouts(*model.split(), layouts=tiled).values()) == {"matches"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (f"{TILED} train.exact=true", "train.exact"),
        (f"{TILED} {TENSOR} parallel.sequence=true", "parallel.sequence"),
        (f"{TILED} {family('mixtral')}", "finds no MLP"),
        (f"{OFFLOAD} plugins.recompute.scope=attention", "needs scope=layer"),
    ],
)
def test_what_cannot_work_is_refused(words, cause):
    with pytest.raises(UserError, match=cause):
        tiny_run(*words.split())


@pytest.mark.soft_gpu  # On a GPU, so small a model would be lost among the libraries' workspaces.
def test_each_saves_a_gpus_memory_as_planned_and_follows_the_plain_loop(tmp_path):
    sizes = {"num_hidden_layers": 12, "intermediate_size": 256}
    data = save_rows(tmp_path / "rows.jsonl", make_rows(64, shortest=64, longest=64))
    meaning = Meaning(save_model(tmp_path / "model", **sizes), data, 2, 32, "sgd", lr=0.1)
    job = "train.precision=bf16 train.micro_batch=32 data.seq_len=64 plugins.liger.enabled=false"
    tiles = "plugins.tiled_mlp.enabled=true plugins.tiled_mlp.tokens=256"
    measured, planned = [], []
    for number, savers in enumerate([RECOMPUTE, f"{RECOMPUTE} {tiles}", f"{OFFLOAD} {tiles}"]):
        words = f"{job} {savers}".split()
        run = train(meaning, tmp_path / str(number), *words)
        assert_follows(run.dir, reference(meaning), loss=5e-3, norm=1e-2, weights=8e-3)
        measured.append(run.summary["peak_memory_bytes"])
        planned.append(plan_of([*meaning.overrides(), *words], "cuda")["peak_bytes"])
    assert torch.tensor(measured).diff().max() < -(2**19)
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.gpu
def test_together_they_follow_the_plain_loop_on_a_gpu():
    layout = f"{TILED} {OFFLOAD} {LORA} train.precision=fp32"
    assert check_layouts(layouts=[layout]) == {layout: "matches"}


@pytest.mark.gpu
def test_offloading_keeps_an_exact_runs_bits():
    kept, moved = (tiny_run("train.exact=true", *x.split()) for x in ("", OFFLOAD))
    assert moved.summary["plugins"]["recompute"]["offloaded"]
    assert kept.summary["exact"]["digest"] == moved.summary["exact"]["digest"]


@pytest.mark.slow
def test_an_8b_model_with_lora_fits_a_row_of_256000_tokens_on_one_card(tmp_path):
    model = config_only(tmp_path, **LLAMA_8B | {"max_position_embeddings": 262144})
    job = ["recipe=llama3-8b-lora", *model, "data.seq_len=256000", "cluster.memory_gb=80"]
    job += ["plugins.recompute.share=1.0", "train.micro_batch=1"]
    savers = ["plugins.tiled_mlp.enabled=true", "plugins.recompute.offload=true"]
    plan = plan_of([*job, *savers], "cuda")
    assert plan["fits"] and not plan_of(job, "cuda")["fits"]
    assert plan["stages"][0]["offloaded_bytes"] == 32 * 2**31
