import pytest
from hypothesis import given
from hypothesis import strategies as st

import isotrain
from isotrain_plugins.host_split.partition import partition_batch
from support.reference import Meaning, load_model, mean_loss, read_metrics
from support.tiny import make_rows, save_model, save_rows

lengths = st.lists(st.integers(1, 500), max_size=40)
hosts = st.lists(st.integers(0, 3), min_size=1, max_size=8).map(sorted)


@given(lengths, hosts)
def test_every_row_goes_to_one_rank_and_counts_differ_by_at_most_one(lengths, hosts):
    shares = partition_batch(lengths, hosts)
    assert sorted(position for share in shares for position in share) == list(range(len(lengths)))
    assert len(shares) == len(hosts)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(lengths, st.integers(1, 6))
def test_no_rank_is_more_than_one_long_row_ahead(lengths, ranks):
    loads = [
        sum(lengths[position] for position in share)
        for share in partition_batch(lengths, [0] * ranks)
    ]
    assert max(loads) - min(loads) <= max(lengths, default=0)


def test_hosts_are_served_before_devices():
    assert partition_batch([9, 8], hosts=[0, 0, 1, 1]) == [[0], [], [1], []]
    assert partition_batch([100, 1, 100, 1], hosts=[0, 1]) == [[0, 1], [2, 3]]


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = save_rows(folder / "rows.jsonl", make_rows(12))
    return Meaning(save_model(folder / "model"), data, steps=2, global_batch=6)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 2), (3, 3)])
def test_evaluation_counts_each_row_once(meaning, tmp_path, ranks, zero):
    sets = {"five": make_rows(5, seed=1), "one": make_rows(1, seed=2)}
    files = [
        f"data.eval.{n}={save_rows(tmp_path / f'{n}.jsonl', rows)}" for n, rows in sets.items()
    ]
    layout = [f"cluster.devices={ranks}", f"parallel.zero={zero}", "eval.every=1"]
    run, summary = isotrain.train(
        [*meaning.overrides(), *files, *layout, f"run.dir={tmp_path / 'run'}"]
    )

    last, model = read_metrics(run)[-1], load_model(run / "model")
    for name, rows in sets.items():
        assert last[f"eval_loss/{name}"] == pytest.approx(
            mean_loss(model, rows)[0].item(), abs=1e-5
        )
    loss, tokens = mean_loss(model, sets["five"] + sets["one"])
    assert (last["eval_loss"], last["eval_tokens"]) == (
        pytest.approx(loss.item(), abs=1e-5),
        tokens,
    )

    report = summary["plugins"]["host_split"]
    assert report["baseline"]["rows_loaded_by_rank"] == report["rows_loaded_by_host"] == 24
    assert report["rows_loaded_by_rank"] == {1: 24, 2: 14, 3: 10}[ranks]
