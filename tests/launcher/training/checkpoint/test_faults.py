"""What a damaged checkpoint, a full disk and a non-finite step leave behind."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import isotrain
from isotrain.cli.main import main
from isotrain.training.checkpoint import catalog
from support.faults import local_plugin
from support.reference import assert_follows, load_model, plain_loop, read_metrics


def train(meaning, folder, *overrides):
    return isotrain.train([*meaning.overrides(), f"run.dir={folder}", *overrides])


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def four_steps(meaning, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return train(meaning.but(steps=4), folder, "checkpoint.every=1", "checkpoint.keep=3").dir


@pytest.fixture
def run(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "run")


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def change_step(path):
    path.write_text(path.read_text().replace('"step": 4', '"step": 5'))


@pytest.mark.slow
def test_only_the_newest_are_kept_and_nothing_is_pickled(four_steps):
    assert saved(four_steps) == ["step-00000002", "step-00000003", "step-00000004"]
    newest = four_steps / "checkpoints" / "step-00000004"
    assert {path.suffix for path in newest.iterdir()} == {".json", ".safetensors"}
    assert json.loads((newest / "manifest.json").read_text())["format_version"] == 2
    files = [four_steps / "config.yaml", *four_steps.rglob("*.safetensors")]
    assert len({path.stat().st_mode for path in files}) == 1, "readable by the same people"
    stored = load_file(newest / "rank-00000.safetensors")
    for name, parameter in load_model(four_steps / "model").named_parameters():
        assert torch.equal(stored[name], parameter)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("rank-00000.safetensors", flip_last_byte, "fails its checksum"),
        ("rank-00000.safetensors", truncate, "has 100 of its"),
        ("rank-00000.safetensors", lambda path: path.unlink(), "is missing"),
        ("manifest.json", truncate, "cut short"),
        ("manifest.json", change_step, "fails its checksum"),
    ],
)
def test_damage_is_found(run, file, damage, cause):
    damage(run / "checkpoints" / "step-00000004" / file)
    warnings = []
    assert catalog.newest_checkpoint(run, warnings.append).step == 3
    assert len(warnings) == 1 and cause in warnings[0] and file in warnings[0]


def test_a_run_falls_back_past_damage(meaning, run, capfd):
    truncate(run / "checkpoints" / "step-00000004" / "rank-00000.safetensors")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    train(meaning, run, "checkpoint.every=1")
    assert "Falling back to step 3" in capfd.readouterr().err
    assert_follows(run, plain_loop(meaning))


def test_a_run_with_no_sound_checkpoint_is_not_started_over(meaning, run):
    for path in run.glob("checkpoints/*/*.safetensors"):
        truncate(path)
    with pytest.raises(isotrain.UserError, match="No checkpoint is sound"):
        train(meaning, run)
    assert len(saved(run)) == 3 and len(read_metrics(run)) == 4


def test_a_later_format_asks_for_an_upgrade(run):
    path = run / "checkpoints" / "step-00000004" / "manifest.json"
    path.write_text(
        json.dumps(catalog.with_checksum(json.loads(path.read_text()) | {"format_version": 99}))
    )
    with pytest.raises(isotrain.UserError, match="Upgrade Isotrain"):
        catalog.newest_checkpoint(run, print)


@pytest.mark.slow
def test_a_failed_write_keeps_the_earlier_checkpoint(meaning, tmp_path):
    full_disk = local_plugin(
        tmp_path,
        "full_disk",
        """
        import resource

        @hookimpl
        def after_step(run):
            if run.step == 4 and run.rank == 1:
                while not (run.dir / "checkpoints" / "step-00000002").exists():
                    pass
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        """,
    )
    run, layout = tmp_path / "run", ["cluster.devices=2", "checkpoint.every=2", "checkpoint.keep=1"]
    with pytest.raises(isotrain.RunFailed, match=r"step-00000004.*rank 1.*File too large"):
        train(meaning, run, *layout, *full_disk)
    assert saved(run) == ["step-00000002"]
    assert len(list(run.rglob("*.safetensors"))) == 2
    train(meaning, run)
    assert_follows(run, plain_loop(meaning))


POISON = """
    @hookimpl
    def transform_model(model, run):
        def poison(module, inputs, output):
            if run.step == 1 and run.rank == run.world_size - 1 and module.training:
                {}

        model.model.norm.register_forward_hook(poison)
"""
BAD_LOSS = POISON.format("return output * torch.nan")
BAD_GRADIENT = POISON.format("output.register_hook(lambda gradient: gradient * torch.inf)")


@pytest.mark.slow
def test_a_non_finite_loss_stops_with_the_step_and_the_rows(meaning, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(isotrain.RunFailed, match=r"loss is not finite at step 2.*line 5.*line 8"):
        train(meaning, run, "cluster.devices=2", *local_plugin(tmp_path, "poison", BAD_LOSS))
    assert saved(run) == ["step-00000001"]
    train(meaning, run)
    assert_follows(run, plain_loop(meaning))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "parallel.zero=0",
        "parallel.zero=0 train.precision=bf16",
        "parallel.zero=1 train.precision=bf16",
        "parallel.zero=2",
        "parallel.zero=2 parallel.offload=optimizer",
        "parallel.zero=3",
    ],
)
def test_a_skipped_step_leaves_no_trace(meaning, tmp_path, layout):
    poison = local_plugin(tmp_path, "poison", BAD_GRADIENT)
    options = ["cluster.devices=2", "train.non_finite=skip", *layout.split(), *poison]
    run = train(meaning.but(steps=4), tmp_path / "run", *options).dir
    metrics = read_metrics(run)
    assert [line.get("skipped", False) for line in metrics] == [False, True, False, False]
    assert metrics[1]["grad_norm"] is None

    def without_step_two(batches):
        return [batches[0], batches[2], batches[0]]

    expected = plain_loop(meaning.but(steps=3), reorder=without_step_two)
    tolerance = 1e-2 if "bf16" in layout else 1e-4
    kept = [metrics[0], *metrics[2:]]
    assert [line["loss"] for line in kept] == pytest.approx(expected.losses, abs=tolerance)
    assert [line["grad_norm"] for line in kept] == pytest.approx(expected.norms, rel=tolerance)


@pytest.mark.slow
def test_any_checkpoint_exports(meaning, four_steps, tmp_path, capsys):
    assert main(["export", str(four_steps), str(tmp_path / "out"), "--step", "2"]) == 0
    expected = plain_loop(meaning.but(steps=2)).weights
    torch.testing.assert_close(
        load_model(tmp_path / "out").state_dict(), expected, atol=1e-4, rtol=0
    )

    assert main(["export", str(four_steps), str(tmp_path / "out")]) == 2
    assert "not empty" in capsys.readouterr().err
    assert main(["export", str(four_steps), str(tmp_path / "other"), "--step", "1"]) == 2
    assert "It has: 2, 3, 4" in capsys.readouterr().err

    checkpoint = four_steps / "checkpoints" / "step-00000003"
    assert main(["export", str(checkpoint), str(tmp_path / "half"), "--precision", "bf16"]) == 0
    stored = load_file(tmp_path / "half" / "model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}
    assert main(["export", str(checkpoint.with_name("step-last")), str(tmp_path / "other")]) == 2

    linked = shutil.copytree(four_steps, tmp_path / "linked")
    (linked / "checkpoints").symlink_to((linked / "checkpoints").rename(tmp_path / "saves"))
    assert main(["export", str(linked / "checkpoints/step-00000003"), str(tmp_path / "other")]) == 0
