"""`parallel.context`: each row's tokens are shared among ranks."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from isotrain import IGNORE, Row, RunStopped, UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.data.batches.collate import Collator
from isotrain.data.batches.context_slices import context_slice
from isotrain.runtime.grid import Grid
from isotrain.testing import check_layouts, tiny_run
from support.faults import local_plugin, stop_after
from support.tiny import save_rows

TWO, THREE = (f"cluster.devices={n} parallel.context={n}" for n in (2, 3))
FOUR = "cluster.devices=4 parallel.context=2"
ZERO_3 = "parallel.zero=3 deepspeed.zero_optimization.stage3_param_persistence_threshold=0"
RECOMPUTE = "plugins.recompute.enabled=true"
PACKED = "data.pack=true data.seq_len=61"
LORA = "plugins.lora.enabled=true plugins.lora.dropout=0.1 model.config.attention_dropout=0.1"


def family(kind, *sizes):
    settings = [f"model_type={kind}", "intermediate_size=32", "num_key_value_heads=2", *sizes]
    return " ".join(f"model.config.{setting}" for setting in settings)


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_make_up_the_whole_and_share_its_targets(seed):
    rng = np.random.default_rng(seed)
    lengths = [tuple(rng.integers(1, 9, rng.integers(1, 4)).tolist()) for _ in range(3)]
    ids = [rng.integers(1, 99, sum(segments)) for segments in lengths]
    labels = [np.where(rng.random(len(row_ids)) < 0.5, row_ids, IGNORE) for row_ids in ids]
    batch, ranks = Collator(0)(list(map(Row, ids, labels, lengths))), int(rng.integers(2, 6))
    parts = [context_slice(batch, rank, ranks, multiple=2) for rank in range(ranks)]
    width = batch.labels.shape[1]
    joined = torch.cat([part.inputs["input_ids"] for part in parts], 1)
    following = torch.cat([part.part.next_labels for part in parts], 1)
    assert joined[:, :width].equal(batch.inputs["input_ids"])
    assert following[:, : width - 1].equal(batch.labels[:, 1:])
    assert sum(part.targets for part in parts) == batch.targets
    assert sum(parts[0].part.lengths) == joined.numel() and joined.shape[1] % (2 * ranks) == 0


def test_context_groups_lie_inside_data_groups_and_around_tensor_groups():
    grid = Grid(rank=7, stages=2, data_ranks=4, tensor_ranks=2, context_ranks=2)
    assert grid.groups("context").tolist()[:4] == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert grid.groups("data").tolist()[:2] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert grid.groups("model").tolist()[0] == [0, 1, 8, 9]
    assert (grid.context_rank, grid.by_rows.data_rank, grid.by_rows.data_ranks) == (1, 1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "layouts"),
    [
        ("", [f"{THREE} train.loss=model", f"{FOUR} parallel.zero=2", f"{TWO} {ZERO_3}"]),
        (
            f"{PACKED} {family('mistral', 'sliding_window=7')}",
            [f"{FOUR} parallel.pipeline=2 {RECOMPUTE}", THREE],
        ),
        (LORA, [f"{THREE} {RECOMPUTE}", f"{FOUR} parallel.tensor=2 parallel.sequence=true"]),
        ("model.config.model_type=gpt2", [THREE]),
        (family("gpt_oss", "num_local_experts=4", "head_dim=8"), [THREE]),
    ],
    ids=["llama", "packed windows", "dropout", "gpt2", "sinks"],
)
def test_it_follows_the_plain_loop(job, layouts):
    assert check_layouts(*job.split(), layouts=layouts) == dict.fromkeys(layouts, "matches")


@pytest.mark.slow
def test_three_ranks_share_the_two_heads_that_a_tensor_rank_has(capsys):
    layout = "cluster.devices=6 parallel.context=3 parallel.tensor=2"
    assert main(["verify", "--ranks", "6", "--steps", "3", *layout.split()]) == 0
    assert "6 ranks (context 3 x tensor 2)" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("task", ["causal", "dpo", "distill"])
def test_ranks_that_get_no_label_keep_step_in_each_task(task, tmp_path):
    prompts = [{"prompt": "a long question " * n} for n in range(2, 10)]
    sides = {"chosen": "yes", "rejected": "no!!"} if task == "dpo" else {"completion": "yes"}
    rows = save_rows(tmp_path / "rows.jsonl", [prompt | sides for prompt in prompts])
    job = [f"task={task}", f"data.train={rows}", f"data.eval={rows}"]
    if task == "distill":
        job.append(f"task.teacher={tiny_run().dir / 'model'}")
    assert check_layouts(*job, layouts=[THREE]) == {THREE: "matches"}


@pytest.mark.slow
def test_a_resume_changes_the_degree(tmp_path):
    job = ["train.steps=4", f"run.dir={tmp_path / 'run'}"]
    with pytest.raises(RunStopped):
        tiny_run(*job, *TWO.split(), "parallel.zero=1", *stop_after(tmp_path, 2))
    runs = tiny_run(*job, *THREE.split()), tiny_run(job[0])
    assert runs[0].summary["layout"]["context"] == 3
    resumed, whole = (load_file(run.dir / "model/model.safetensors") for run in runs)
    torch.testing.assert_close(resumed, whole, atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_plugins_split_sees_a_context_group_as_one_rank(tmp_path):
    backwards = """
        @hookimpl
        def split_batch(lengths, run):
            return list(range(len(lengths)))[::-1][run.grid.data_rank :: run.grid.data_ranks]
    """
    run = tiny_run(*FOUR.split(), *local_plugin(tmp_path, "backwards", backwards))
    assert run.summary["eval_loss"] == pytest.approx(tiny_run().summary["eval_loss"], abs=1e-5)


@pytest.mark.slow
def test_the_plan_halves_the_activations_and_counts_the_swaps(capsys):
    def planned(*words):
        job = ["plugins.fused_layers.enabled=false", "data.seq_len=512", "train.micro_batch=4"]
        assert main(["plan", "--json", "cluster.devices=2", *job, *words]) == 0
        return json.loads(capsys.readouterr().out)

    usual, plan = planned(), planned("parallel.context=2")
    held = [report["stages"][0]["passes"]["activations"] for report in (usual, plan)]
    assert held[1] == pytest.approx(held[0] / 2, rel=0.15)
    # In each of 2 layers, 4 tensors of 16 rows go out and back, and half of each leaves its rank.
    swapped = 2 * 4 * 2 * 16 * 512 * 96 * 4 // 2
    assert plan["wire_bytes_per_step"] - usual["wire_bytes_per_step"] == swapped


def test_deepspeeds_sequence_parallel_size_becomes_it():
    sizes = ["deepspeed.gradient_accumulation_steps=3", "train.micro_batch=5"]
    config = compose(["cluster.devices=4", "deepspeed.sequence_parallel_size=2", *sizes])
    assert (config.parallel.context, config.train.global_batch, config.deepspeed) == (2, 30, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("cluster.devices=3", "multiple of 2 ranks"),
        ("train.exact=true", "parts of each row"),
        ("train.packed_attention=mask", "builds no masks"),
        ("model.config.model_type=t5 model.config.d_ff=64", "task=seq2seq"),
        (family("mixtral", "output_router_logits=true"), "balance loss"),
        (family("lfm2", "layer_types=[conv,full_attention]"), "parallel.context=2 (needs|cannot)"),
        # It scales some layers' queries by their place in the tensor, from 8,192 tokens on.
        (family("llama4_text", "num_hidden_layers=4", "intermediate_size_mlp=32"), "logits change"),
        (family("llama", "rope_parameters={rope_type:dynamic,factor:2.0}"), "rotary"),
    ],
)
def test_what_cannot_be_parted_is_refused(words, cause):
    with pytest.raises(UserError, match=cause):
        tiny_run(*TWO.split(), *words.split())
