"""`share=auto` recomputes as few layers as memory allows."""

import pytest

from support.faults import local_plugin
from support.planning import plan_of
from support.reference import Meaning, assert_follows
from support.splits import layout, reference, train
from support.tiny import make_rows, save_model, save_rows

ON = ["plugins.recompute.enabled=true", "data.seq_len=200", "plugins.fused_layers.enabled=false"]
AUTO = [*ON, "plugins.recompute.share=auto"]


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = save_rows(folder / "rows.jsonl", make_rows(8, shortest=200, longest=200))
    return Meaning(save_model(folder / "model", num_hidden_layers=6), data, steps=2, global_batch=4)


def room_for(meaning, layers, *more):
    """Enough with this many of the six layers recomputed, and not with one fewer."""
    shares = (f"plugins.recompute.share={count / 6}" for count in (layers, layers - 1))
    peaks = [plan_of([*meaning.overrides(), *ON, share, *more])["peak_bytes"] for share in shares]
    assert peaks[0] < peaks[1]
    return f"cluster.memory_gb={sum(peaks) / 2 / 2**30}"


def recomputed(run):
    return len(run.summary["plugins"]["recompute"]["recomputed_layers"])


@pytest.mark.slow
def test_with_room_for_everything_it_recomputes_nothing(meaning, tmp_path):
    run = train(meaning, tmp_path, *AUTO)
    assert recomputed(run) == run.summary["plugins"]["recompute"]["second_passes"] == 0
    assert "share: auto" in (tmp_path / "config.yaml").read_text()


@pytest.mark.slow
def test_it_takes_the_fewest_layers_with_which_one_row_fits(meaning, tmp_path):
    limit = [room_for(meaning, 4, "train.micro_batch=1"), "train.micro_batch=auto"]
    run = train(meaning, tmp_path, *AUTO, *limit)
    assert (recomputed(run), run.summary["layout"]["micro_batch"]) == (4, 1)
    assert plan_of([*meaning.overrides(), *AUTO, *limit])["chosen"] == {
        "plugins.recompute.share": 0.667
    }
    assert_follows(run.dir, reference(meaning))


@pytest.mark.slow
def test_all_ranks_recompute_what_the_most_crowded_one_must(meaning, tmp_path):
    body = """
        from torch._subclasses import FakeTensor

        @hookimpl
        def transform_model(model, run):
            def check(module, args, output):
                short = run.rank == 1 and run.config.plugins.recompute.share < 0.5
                if short and not isinstance(output, FakeTensor):
                    raise torch.OutOfMemoryError("CUDA out of memory.")

            model.model.norm.register_forward_hook(check)
    """
    crowded = local_plugin(tmp_path, "crowded", body)
    run = train(meaning, tmp_path / "run", *AUTO, *layout(tensor=2), *crowded)
    assert recomputed(run) == 3
    assert_follows(run.dir, reference(meaning))


def test_every_comes_before_auto(meaning, tmp_path):
    assert recomputed(train(meaning, tmp_path, *AUTO, "plugins.recompute.every=3")) == 2
