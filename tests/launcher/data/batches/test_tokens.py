"""Micro-batches that are filled by tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import isotrain
from isotrain.compose.compose import compose
from isotrain.data.batches.micro import group_by_tokens
from support.faults import local_plugin
from support.reference import Meaning, assert_follows
from support.splits import layout, reference, train
from support.tiny import make_rows, save_model, save_rows

WATCH = """
    ORDER = 300

    @hookimpl
    def transform_batch(batch, run):
        run.state("watch").setdefault("sizes", []).append(batch.labels.numel())

    @hookimpl
    def report(run):
        return run.state("watch")
"""


@given(st.lists(st.integers(1, 40), max_size=30), st.integers(1, 100), st.booleans())
def test_groups_hold_each_row_once_and_stay_within_their_tokens(lengths, most, joined):
    groups = group_by_tokens(lengths, most, joined)
    assert sorted(position for group in groups for position in group) == list(range(len(lengths)))
    for group in groups:
        sizes = [lengths[position] for position in group]
        tokens = sum(sizes) if joined else len(sizes) * max(sizes)
        assert len(sizes) == 1 or tokens <= most


def test_short_rows_fill_what_one_long_row_takes():
    lengths = [100, *[10] * 30]
    assert sorted(map(len, group_by_tokens(lengths, 100, joined=True))) == [1, 10, 10, 10]


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    """One long row makes its rank need more micro-batches than the other."""
    folder = tmp_path_factory.mktemp("inputs")
    rows = [*make_rows(1, shortest=90, longest=90), *make_rows(24, longest=12)]
    data = save_rows(folder / "rows.jsonl", rows)
    return Meaning(save_model(folder / "model"), data, 3, 12, optimizer="sgd", lr=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        [*layout(data=2, zero=3), "plugins.unpad.enabled=true"],
        [*layout(pipeline=2, data=2, zero=1), "plugins.unpad.enabled=true"],
        [*layout(data=2, zero=2), "plugins.host_split.enabled=false"],
    ],
    ids=["zero3", "pipeline", "padded"],
)
def test_they_follow_the_plain_loop(meaning, tmp_path, split):
    more = [
        "train.micro_tokens=30",
        f"data.eval={meaning.data}",
        *local_plugin(tmp_path, "watch", WATCH),
    ]
    run = train(meaning, tmp_path / "run", *split, *more)
    assert_follows(run.dir, reference(meaning))
    sizes = set(run.summary["plugins"]["watch"]["sizes"]) - {90}
    assert 12 < max(sizes) <= 30


def test_the_later_of_rows_and_tokens_wins():
    assert compose(["train.micro_tokens=9", "train.micro_batch=3"]).train.micro_tokens is None
    assert compose(["recipe=llama3-8b", "train.micro_tokens=9"]).train.micro_batch != "auto"


def test_an_encoder_decoder_is_refused(meaning, tmp_path):
    t5 = meaning.but(model=save_model(tmp_path / "t5", "t5"))
    with pytest.raises(isotrain.UserError, match="needs a label for each token"):
        train(t5, tmp_path / "run", "train.micro_tokens=30")
