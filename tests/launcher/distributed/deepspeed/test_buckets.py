import pytest

import isotrain
from support.faults import local_plugin
from support.reference import Meaning, assert_follows, plain_loop
from support.tiny import make_rows, save_model, save_rows

pytestmark = pytest.mark.slow

SPY = """
    @hookimpl
    def before_training(run):
        engine, sizes = run.engine.deepspeed, run.state("spy").setdefault("sizes", [])
        reduce = engine.allreduce_bucket

        def counting(bucket, *others):
            sizes.append(sum(gradient.numel() for gradient in bucket[:-1]))
            return reduce(bucket, *others)

        engine.allreduce_bucket = counting

    @hookimpl
    def report(run):
        return run.state("spy")
"""


@pytest.mark.parametrize("layout", ["cluster.devices=2", "cluster.devices=4 parallel.pipeline=2"])
def test_without_zero_gradients_are_reduced_in_buckets_of_the_given_size(tmp_path, layout):
    rows = save_rows(tmp_path / "rows.jsonl", make_rows(14))
    meaning = Meaning(save_model(tmp_path / "model"), rows, steps=2, optimizer="sgd", lr=0.5)
    words = [*layout.split(), "deepspeed.zero_optimization.reduce_bucket_size=2000"]
    words += [*local_plugin(tmp_path, "spy", SPY), f"run.dir={tmp_path / 'run'}"]
    run, summary = isotrain.train([*meaning.overrides(), *words])
    assert_follows(run, plain_loop(meaning))
    assert 0 < max(summary["plugins"]["spy"]["sizes"]) <= 2000
