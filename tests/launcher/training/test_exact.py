"""`train.exact`: the same bits on any layout."""

import functools
import json
import math

import pytest
import torch
from safetensors.torch import load_file

from isotrain import RunFailed, RunStopped, UserError
from isotrain.cli.main import main
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.families import DEEPSEEK, family
from support.faults import local_plugin, stop_after
from support.planning import LLAMA_8B, config_only, plan_of
from support.preferences import task_and_data
from support.reference import read_metrics
from support.tiny import save_rows

DATA, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
EXACT = "train.exact=true optimizer.weight_decay=0.1 train.clip=0.5"
RECOMPUTE = "plugins.recompute.enabled=true"
FUSED = "plugins.fused_layers"
SHARDED = "deepspeed.zero_optimization.reduce_bucket_size=1000"  # Smaller sums would stay whole.
ZERO_3 = f"{ZERO_3} {SHARDED}"
THREE = f"cluster.devices=3 parallel.zero=2 train.micro_batch=auto {SHARDED}"
TIED = "model.config.tie_word_embeddings=true model.config.attention_dropout=0.1 train.steps=4"
GPT2 = "model.config.model_type=gpt2 model.config.n_inner=37"  # Its weights are not aligned.
BALANCED = family("mixtral", "output_router_logits=true")
T5 = "model.config.model_type=t5 model.config.d_ff=64 model.config.d_kv=8"


def exact(*settings):
    return tiny_run(*" ".join([EXACT, *settings]).split())


def bits(run):
    return [(line["digest"], line["grad_norm"]) for line in read_metrics(run.dir)]


@functools.cache
def alone(job):
    return exact(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "layouts"),
    [
        (
            TIED,
            [THREE, f"{ZERO_3} {RECOMPUTE}", PIPELINE, "cluster.hosts=2 cluster.one_machine=true"],
        ),
        (f"{TIED} train.precision=bf16", [THREE, ZERO_3, f"{PIPELINE} {RECOMPUTE}"]),
        (GPT2, [ZERO_2, ZERO_3, f"{PIPELINE} cluster.devices=4 parallel.zero=1"]),
        (f"{T5} optimizer=sgd optimizer.momentum=0.9 cluster.threads=2", [ZERO_3]),
        (f"{BALANCED} data.pack=true data.seq_len=64", [ZERO_3, PIPELINE]),
        ("plugins.lora.enabled=true plugins.lora.dropout=0.1 plugins.nf4.enabled=true", [ZERO_3]),
        (f"{TIED} train.precision=bf16 model.config.attention_bias=true", [ZERO_3]),
        (f"{DEEPSEEK} train.precision=bf16", [ZERO_3]),
    ],
    ids=["fp32", "bf16", "gpt2", "t5", "mixture", "qlora", "biases", "fp32 router"],
)
def test_every_layout_gives_the_same_bits(job, layouts):
    expected = load_file(alone(job).dir / "model/model.safetensors")
    assert len(set(bits(alone(job)))) == len(bits(alone(job)))
    for layout in layouts:
        run = exact(job, layout)
        assert bits(run) == bits(alone(job)), layout
        weights = load_file(run.dir / "model/model.safetensors")
        assert all(torch.equal(weights[name], expected[name]) for name in expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        f"{FUSED}.matmul=own model.config.tie_word_embeddings=true data.pack=true",
        f"{FUSED}.matmul=torch plugins.lora.enabled=true cluster.threads=2",
    ],
    ids=["whole", "lora"],
)
def test_fused_layers_give_the_same_bits_on_every_layout(job):
    job = f"{FUSED}.enabled=true {job}"
    core = f"{RECOMPUTE} plugins.recompute.scope=attention"
    norms_stay_whole = ZERO_3.replace("threshold=0", "threshold=100")
    for layout in (f"{norms_stay_whole} {core}", f"{ZERO_3} {RECOMPUTE}", PIPELINE):
        run = exact(job, layout)
        assert bits(run) == bits(alone(job)), layout
        passes = run.summary["plugins"]["fused_layers"]
        assert passes["fused_passes"] and not passes["stock_passes"]


@pytest.mark.gpu
def test_a_gpu_gives_the_same_bits_under_zero():
    job = f"{TIED} model.attention=eager"
    layouts = [ZERO_3, PIPELINE] if torch.cuda.device_count() > 1 else ["parallel.zero=3"]
    for layout in layouts:
        assert bits(exact(job, layout, RECOMPUTE)) == bits(alone(job))


@pytest.mark.slow
def test_sharded_sums_keep_the_bits_over_many_pieces_and_where_a_rank_skips_a_module(tmp_path):
    body = """
        @hookimpl
        def transform_model(model):
            def skip_short_rows(module, arguments, output):
                return output.detach() if output.shape[1] < 12 else output

            model.model.layers[1].mlp.register_forward_hook(skip_short_rows)
    """
    skipping = " ".join(local_plugin(tmp_path, "skipping", body))
    job = f"model.config.intermediate_size=9001 {skipping}"
    assert bits(exact(job, THREE)) == bits(exact(job))


@pytest.mark.slow
def test_all_the_weights_of_an_8b_model_plan_under_60_gib(tmp_path):
    job = ["recipe=llama3-8b", *config_only(tmp_path, **LLAMA_8B), "data.seq_len=2048"]
    plan = plan_of([*job, "train.exact=true", "cluster.memory_gb=80"], "cuda")
    assert plan["fits"] and plan["peak_bytes"] < 60 * 2**30
    assert plan["stages"][0]["passes"]["gradients"] > plan["parameters"]


@pytest.mark.slow
def test_preferences_keep_their_reference_exact(tmp_path):
    rows = [{"prompt": "a" * n, "chosen": "yes", "rejected": "no" * n} for n in range(1, 9)]
    job = f"task=dpo data.train={save_rows(tmp_path / 'pairs.jsonl', rows)} data.eval=null"
    assert bits(exact(job)) == bits(exact(job, PIPELINE, "train.micro_batch=4"))


@pytest.mark.slow
@pytest.mark.parametrize("job", [TIED, f"{GPT2} optimizer=sgd optimizer.momentum=0.9"])
def test_it_follows_the_plain_loop(job):
    assert check_layouts(*f"{EXACT} {job}".split(), layouts=[DATA]) == {DATA: "matches"}


@pytest.mark.slow
def test_restarts_on_other_layouts_keep_the_bits_and_the_threads(tmp_path, capsys):
    job = f"{TIED} cluster.threads=2"
    with pytest.raises(RunStopped):
        exact(job, THREE, f"run.dir={tmp_path / 'run'}", *stop_after(tmp_path, 2))
    run = exact(TIED, PIPELINE, "cluster.threads=null", f"run.dir={tmp_path / 'run'}")
    assert bits(run) == bits(alone(job)) and run.summary["exact"]["threads"] == 2
    assert "Warning: this run has changed" not in capsys.readouterr().err
    exact(TIED, "train.steps=5", f"run.dir={tmp_path / 'run'}")
    assert "changed in threads (2 -> 1). From step 5 on" in capsys.readouterr().err


@pytest.mark.slow
def test_compare_names_the_step_at_which_runs_part(tmp_path, capsys):
    nudge = """
        @hookimpl
        def after_update(run):
            if run.step == 3:
                whole = run.trained.whole("model.norm.weight")
                whole[5] = whole[5].nextafter(torch.tensor(9.0))
                run.trained.assign("model.norm.weight", whole)
    """
    nudged = exact(TIED, *local_plugin(tmp_path, "nudge", nudge))
    assert main(["compare", *(str(run.dir) for run in (alone(TIED), nudged))]) == 0
    assert capsys.readouterr().out.endswith("at step 3.\n")


@pytest.mark.slow
def test_gradients_that_leave_the_range_are_neither_cut_nor_lost(tmp_path):
    swing = """
        @hookimpl
        def loss_denominator(tokens, run):
            return tokens * [1, 1e-12, 1e12, 1][min(run.step, 3)]
    """
    job = f"{TIED} optimizer.lr=0 {' '.join(local_plugin(tmp_path, 'swing', swing))}"
    run, split = exact(job), exact(job, ZERO_3)
    usual = read_metrics(exact(job, "train.exact=false").dir)
    norms = [line["grad_norm"] for line in usual]
    assert norms[1] > 1e20 * norms[2] > 0
    assert [norm for _, norm in bits(run)] == pytest.approx(norms, rel=1e-5, abs=0)
    assert bits(run) == bits(split)


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_moves_nothing(tmp_path):
    poison = """
        @hookimpl
        def transform_model(model, run):
            def poison(module, inputs, output):
                return output * float("nan") if run.step == 1 else output

            model.model.norm.register_forward_hook(poison)
    """
    job = " ".join([DATA, "data.eval=null", *local_plugin(tmp_path, "poison", poison)])
    first, second, third = bits(exact(job, "train.non_finite=skip"))
    assert second == (first[0], None) and third[0] != first[0] and math.isfinite(third[1])
    with pytest.raises(RunFailed, match="not finite at step 2"):
        exact(job)


@pytest.mark.slow
def test_the_plan_counts_the_sums_and_their_traffic(capsys):
    def planned(*words):
        assert main(["plan", "--json", "cluster.devices=2", "train.micro_batch=1", *words]) == 0
        return json.loads(capsys.readouterr().out)

    usual, plan = planned(), planned("train.exact=true", "train.micro_batch=4")
    assert plan["stages"][0]["passes"]["gradients"] == 8 * plan["parameters"]
    assert plan["wire_bytes_per_step"] == 2 * usual["wire_bytes_per_step"]
    assert {entry["layout"]["micro_batch"] for entry in [plan, *plan["ranking"]]} == {1}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (TENSOR, "parallel.tensor"),
        ("parallel.zero=2 parallel.offload=optimizer", "parallel.offload"),
        ("optimizer=adamw_8bit", "optimizer=adamw_8bit"),
        ("train.compile=true", "train.compile"),
        ("deepspeed.data_types.keep_in_fp32_modules=[norm]", "deepspeed.data_types"),
        ("deepspeed.zero_optimization.zero_quantized_weights=true", "zero_quantized_weights"),
        pytest.param(
            "model.config.model_type=opt model.config.layerdrop=0.1",
            "layerdrop",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_cannot_be_exact_is_refused(words, cause):
    with pytest.raises(UserError, match=f"train.exact=true cannot run with .*{cause}"):
        exact(words)


@pytest.mark.slow
def test_pairs_that_are_no_longer_joined_are_a_changed_condition(tmp_path, capsys):
    words = [*task_and_data(tmp_path, "simpo"), "train.exact=true", f"run.dir={tmp_path / 'run'}"]
    tiny_run(*words)
    tiny_run(*words, "train.steps=4", "plugins.unpad.enabled=false")
    assert "changed in joined examples (True -> False)" in capsys.readouterr().err
