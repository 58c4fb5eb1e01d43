"""`isotrain verify` passes sound runs, and names what is at fault in others."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from isotrain.cli.main import main
from support.faults import local_plugin
from support.tiny import make_rows, save_model, save_rows

SCALED_BY_RANKS = """
    @hookimpl
    def weights_loaded(model, run):
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient * run.world_size)
"""
BLANK_TOKEN = """
    @hookimpl
    def transform_batch(batch, run):
        batch.inputs["input_ids"][:, 1] *= run.rank == 0
"""
SKIPPED_REDUCTION = """
    @hookimpl
    def before_training(run):
        run.engine.deepspeed.allreduce_gradients = lambda *args, **kwargs: None
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return [
        f"model.name={save_model(folder / 'model')}",
        f"data.train={save_rows(folder / 'rows.jsonl', make_rows(16))}",
        "train.global_batch=6",
    ]


@pytest.fixture
def verify(inputs, tmp_path, monkeypatch, capsys):
    """Gives the exit status and all output, and checks that nothing is left behind."""
    places = [tmp_path / "work", tmp_path / "temporary"]
    for place in places:
        place.mkdir()
    monkeypatch.chdir(places[0])
    monkeypatch.setattr(tempfile, "tempdir", str(places[1]))

    def run(line, *plugins):
        words = [word for plugin in plugins for word in plugin]
        status = main(["verify", "--steps=2", *inputs, *line.split(), *words])
        assert [path for place in places for path in place.iterdir()] == []
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "body", "mark", "first"),
    [
        ("scaled", SCALED_BY_RANKS, "MEANING", "step 1 grad_norm"),
        ("blanked", BLANK_TOKEN, "LAYOUT", "step 1 loss"),
        ("unreduced", SKIPPED_REDUCTION, "LAYOUT", "step 1 grad_norm"),
    ],
)
def test_a_planted_fault_is_named(verify, tmp_path, name, body, mark, first):
    status, output = verify("cluster.devices=2", local_plugin(tmp_path, name, body, mark))
    assert status == 1
    assert f"first differ in: {first}." in output
    assert f"At fault: plugin {name}. " in output
    assert "another train.seed" not in output


@pytest.mark.slow
def test_a_mismatch_under_one_seed_alone_says_so_and_still_fails(verify, tmp_path):
    body = """
        @hookimpl
        def weights_loaded(model, run):
            if run.config.train.seed == 0:
                for parameter in model.parameters():
                    parameter.register_hook(lambda gradient: gradient * 2)
    """
    status, output = verify("", local_plugin(tmp_path, "unlucky", body, "LAYOUT"))
    assert status == 1
    assert "At fault: plugin unlucky. " in output
    assert "With another train.seed the sides agree" in output


@pytest.mark.slow
def test_a_warm_up_and_a_tiny_rate_do_not_hide_a_wrong_update(verify, tmp_path):
    body = """
        @hookimpl
        def build_optimizer(groups, run):
            return torch.optim.AdamW(groups, lr=1.1 * run.config.optimizer.lr)
    """
    status, output = verify(
        "optimizer.lr=1e-9 schedule.warmup_steps=100000",
        local_plugin(tmp_path, "faster", body, "LAYOUT"),
    )
    assert status == 1
    assert "At fault: plugin faster. " in output
    (line,) = [line for line in output.splitlines() if line.startswith("weights, worst tensor")]
    assert line.endswith("MISMATCH")


@pytest.mark.slow
def test_a_plugin_of_the_meaning_applies_to_both_sides(verify, tmp_path):
    body = """
        import contextlib

        @hookimpl
        def transform_model(model):
            model.model.embed_tokens.requires_grad_(False)
            model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Dropout(0.5))

        @hookimpl
        def weights_loaded(model):
            model.lm_head.weight.data.mul_(3)

        @hookimpl
        def before_training(run):
            run.state("all").setdefault("scale", 2.0)

        @hookimpl
        def save_state(run):
            return run.state("all")

        @hookimpl
        def load_state(state, run):
            run.state("all").update(state)

        @hookimpl
        @contextlib.contextmanager
        def wrap_step(run):
            run.state("all")["scale"] += 1
            yield

        @hookimpl
        def transform_batch(batch):
            batch.inputs["input_ids"] = batch.inputs["input_ids"] // 2

        @hookimpl
        def build_optimizer(groups, run):
            return torch.optim.RMSprop(groups, lr=run.config.optimizer.lr / 2)

        @hookimpl
        def compute_loss(logits, batch, run):
            scaled = logits[:, :-1].transpose(1, 2) * run.state("all")["scale"]
            return torch.nn.functional.cross_entropy(scaled, batch.labels[:, 1:], reduction="sum")

        @hookimpl
        def loss_denominator(rows):
            return rows

        @hookimpl
        def after_step(metrics, run):
            assert {"lr", "input_tokens", "step_seconds", "eval_tokens"} <= metrics.keys()
            run.state("all")["scale"] *= run.grid.add_up(1)[0] / run.world_size / 2
    """
    held_out = save_rows(tmp_path / "held.jsonl", make_rows(7, seed=1))
    status, output = verify(
        f"cluster.devices=2 data.eval.held={held_out}",
        local_plugin(tmp_path, "all", body, "MEANING"),
    )
    assert status == 0, output
    assert "step 2 eval_loss/held" in output


@pytest.mark.slow
def test_a_layout_plugin_applies_to_the_engine_alone(verify, tmp_path):
    body = """
        @hookimpl
        def transform_model(model):
            model.model.norm.requires_grad_(False)
    """
    status, output = verify("", local_plugin(tmp_path, "freeze", body, "LAYOUT"))
    assert status == 1
    assert "do not train the same parameters: model.norm.weight" in output
    assert "At fault: plugin freeze. " in output


@pytest.mark.slow
def test_a_crash_is_a_finding_and_an_innocent_plugin_is_cleared(verify, tmp_path):
    crash = """
        @hookimpl
        def after_step(run):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    plugins = local_plugin(tmp_path, "a_idle", ""), local_plugin(tmp_path, "crash", crash)
    status, output = verify("", *plugins)
    assert status == 1
    assert "SIGKILL" in output and "Its log" not in output
    assert "At fault: plugin crash. " in output


@pytest.mark.slow
def test_a_hang_is_a_finding(verify, tmp_path, monkeypatch):
    from isotrain.config.convert import changed
    from isotrain.tools.verify import blame, check

    def patient(config, suspects):
        """Only the run that hangs is given a short limit, so a busy machine fails no other."""
        return changed(blame.without(config, suspects), {"cluster.timeout": 120})

    monkeypatch.setattr(check, "without", patient)
    hang = """
        @hookimpl
        def after_step(run):
            signal.pause()
    """
    status, output = verify("cluster.timeout=3", local_plugin(tmp_path, "hang", hang))
    assert status == 1
    assert "made no progress" in output
    assert "At fault: plugin hang. " in output


@pytest.mark.slow
def test_a_setting_is_named(verify):
    """Divided this far and sent in fp16, small gradients arrive as zero."""
    status, output = verify(
        "cluster.devices=2 plugins.host_split.enabled=false "
        "deepspeed.communication_data_type=fp16 deepspeed.gradient_predivide_factor=1e6"
    )
    assert status == 1
    assert "At fault: deepspeed.communication_data_type=fp16. " in output


@pytest.mark.slow
def test_a_cluster_shrinks_to_two_hosts_and_nothing_is_submitted(verify, tmp_path):
    body = """
        @hookimpl
        def before_training(run):
            assert run.grid.data_hosts == (0, 1)
    """
    status, output = verify(
        "--ranks=2 cluster=slurm cluster.hosts=4 cluster.devices=8 parallel.zero=3 "
        "train.global_batch=512 model.config.attention_dropout=0.2 train.precision=bf16",
        local_plugin(tmp_path, "hosts", body),
    )
    assert status == 0, output
    assert "32 ranks on 4 hosts (data 32) shrink to 2 ranks on 2 hosts (data 2)" in output
    assert "dropout: off" not in output
    assert "in fp32" in output


@pytest.mark.slow
def test_real_precision_has_its_own_tolerance_and_still_finds_a_fault(verify, tmp_path):
    status, output = verify(
        "--real-precision train.precision=bf16 cluster.devices=2",
        local_plugin(tmp_path, "scaled", SCALED_BY_RANKS, "LAYOUT"),
    )
    assert status == 1
    assert "in bf16" in output and "5e-02" in output
    assert "At fault: plugin scaled. " in output  # so bf16 agrees without it


@pytest.mark.slow
def test_a_plugin_may_ask_to_be_left_out(verify, tmp_path):
    body = """
        SKIP_VERIFY = "it would page someone"

        @hookimpl
        def before_training(run):
            raise RuntimeError("paged")
    """
    status, output = verify("", local_plugin(tmp_path, "pager", body))
    assert status == 0, output
    assert "pager is left out, because it would page someone" in output


def test_a_stop_signal_leaves_nothing(verify, tmp_path):
    body = """
        @hookimpl
        def after_step(run):
            signal.raise_signal(signal.SIGTERM)
    """
    status, output = verify("", local_plugin(tmp_path, "stop", body))
    assert status == 130
    assert "resume" not in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.stepz=2", "train.steps"),
        ("--steps=11", "2 to 10"),
        ("data.train=absent.jsonl", "absent.jsonl"),
    ],
)
def test_mistakes_are_refused_as_train_refuses_them(verify, line, message):
    status, output = verify(line)
    assert status == 2
    assert message in output


def test_the_plain_loop_imports_none_of_the_engines_arithmetic():
    import isotrain.tools.verify

    shared = ("distributed", "objectives", "training.loop", "training.parameter_groups")
    shared += ("runtime.loader", "runtime.feeds", "data.batches.micro")
    assert all(find_spec(f"isotrain.{module}") for module in shared)
    for name in ("plain_loop.py", "oracle.py"):
        source = Path(isotrain.tools.verify.__file__).with_name(name).read_text()
        assert not [module for module in shared if f"isotrain.{module}" in source]
        assert "collat" not in source.replace("batches.collate import MicroBatch", "")
