"""`parallel.expert`: a mixture's experts are placed on several ranks."""

import json

import pytest
import torch
from safetensors.torch import load_file

from isotrain import RunStopped, UserError
from isotrain.cli.main import main
from isotrain.testing import check_layouts, tiny_run
from support.families import DEEPSEEK, MIXTRAL, QWEN, family
from support.faults import local_plugin, stop_after
from support.reference import read_metrics

TWO, THREE, FOUR = (f"cluster.devices={n} parallel.expert={n}" for n in (2, 3, 4))
ZERO_3 = "parallel.zero=3 deepspeed.zero_optimization.stage3_param_persistence_threshold=0"
STOCK = "plugins.deferred_reduce.enabled=false"
LORA, NF4, INT8 = (f"plugins.{name}.enabled=true" for name in ("lora", "nf4", "int8"))
WITH_DATA = f"{TWO} cluster.devices=4"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "layouts"),
    [
        (
            f"{MIXTRAL} model.config.output_router_logits=true",
            [f"{WITH_DATA} parallel.zero=2", f"{WITH_DATA} parallel.pipeline=2"],
        ),
        (f"{QWEN} optimizer=muon", [f"{FOUR} plugins.recompute.enabled=true"]),
        (f"{QWEN} {LORA}", [f"{WITH_DATA} {ZERO_3}"]),
        (
            family("gpt_oss", "num_local_experts=4", "head_dim=8"),
            [THREE, f"{WITH_DATA} {ZERO_3} {STOCK}"],
        ),
        (DEEPSEEK, [f"{WITH_DATA} parallel.zero=1 {STOCK}"]),
        (f"{MIXTRAL} {LORA}", [f"{THREE} {NF4}", f"{THREE} {INT8}"]),
    ],
    ids=["mixtral", "qwen3", "lora", "gpt-oss", "deepseek", "quantised"],
)
def test_it_follows_the_plain_loop(job, layouts):
    assert check_layouts(*job.split(), layouts=layouts) == dict.fromkeys(layouts, "matches")


@pytest.mark.slow
def test_four_expert_ranks_twice_over(capsys):
    words = f"--ranks 8 --steps 3 {MIXTRAL} {FOUR} cluster.devices=8 parallel.zero=1"
    assert main(["verify", *words.split()]) == 0
    assert "8 ranks (data 2 x expert 4)" in capsys.readouterr().out


@pytest.mark.slow
def test_ranks_without_rows_or_tokens_keep_step_and_the_load_shows_it(tmp_path):
    first_two = """
        @hookimpl
        def transform_model(model):
            def choose(router, arguments, output):
                return *output[:2], torch.arange(2).expand_as(output[2])

            for layer in model.model.layers:
                layer.mlp.gate.register_forward_hook(choose)
    """
    job = [*MIXTRAL.split(), "train.global_batch=3", *local_plugin(tmp_path, "two", first_two)]
    split, whole = (read_metrics(tiny_run(*job, *words).dir) for words in (FOUR.split(), []))
    for line, expected in zip(split, whole, strict=True):
        assert (line["expert_load"], line["idle_experts"]) == (4.0, 12)
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_a_resume_changes_the_degree(tmp_path):
    job = [*MIXTRAL.split(), "train.steps=4", "optimizer.eps=1e-6", f"run.dir={tmp_path / 'run'}"]
    with pytest.raises(RunStopped):
        tiny_run(*job, *WITH_DATA.split(), "parallel.zero=1", *stop_after(tmp_path, 2))
    runs = tiny_run(*job, *THREE.split()), tiny_run(*job[:-1])
    resumed, whole = (load_file(run.dir / "model/model.safetensors") for run in runs)
    torch.testing.assert_close(resumed, whole, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "part", "bytes_each"),
    [
        ("", "optimizer", 8),
        (f"{LORA} {NF4}", "weights", 1 / 2 + 4 / 64),
        (f"{LORA} {INT8}", "weights", 1 + 4 * (2 * 32 + 96) / (3 * 96 * 32)),
    ],
    ids=["float", "nf4", "int8"],
)
def test_the_plan_halves_the_experts_state(capsys, job, part, bytes_each):
    def state(words=""):
        assert main(["plan", *f"--json cluster.devices=2 {MIXTRAL} {job} {words}".split()]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["passes"][part]

    experts = 2 * 8 * 3 * 96 * 32  # layers, experts, matrices and their two sides
    assert state() - state("parallel.expert=2") == round(bytes_each * experts / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "this llama model has none"),
        (f"{MIXTRAL} cluster.devices=4 parallel.tensor=2", "beside parallel.tensor"),
        (f"{MIXTRAL} {THREE} model.config.num_local_experts=2", "at most 2"),
        (f"{MIXTRAL} {LORA} plugins.lora.dropout=0.1", "Set plugins.lora.dropout=0"),
        (f"{MIXTRAL} {NF4} model.config.intermediate_size=5", "blocks of 64"),
    ],
)
def test_what_cannot_be_split_is_refused(words, cause):
    with pytest.raises(UserError, match=cause):
        tiny_run(*TWO.split(), *words.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "cause"), [("Dropout(0.1)", "dropout inside"), ("Identity()", "among the experts")]
)
def test_a_plugins_module_must_split_with_the_experts(tmp_path, module, cause):
    adds = f"""
        @hookimpl
        def transform_model(model):
            model.model.layers[0].mlp.experts.down_proj_addend = torch.nn.{module}
    """
    with pytest.raises(UserError, match=cause):
        tiny_run(*TWO.split(), *MIXTRAL.split(), *local_plugin(tmp_path, "adds", adds))
