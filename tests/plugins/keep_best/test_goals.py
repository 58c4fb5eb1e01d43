"""A metric knows whether lower or higher is better."""

import pytest

from isotrain.testing import tiny_run
from support.corpus import save_records
from support.plugin_packages import refusal
from support.reference import read_metrics


@pytest.mark.parametrize("plugin", ["keep_best", "early_stop"])
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("task=classify {0}.metric=eval_accuracy {0}.goal=min", "the worst eval_accuracy"),
        ("task=dpo {0}.metric=eval_reward_margin {0}.goal=min", "the worst eval_reward_margin"),
        ("{0}.goal=max", "the worst eval_loss"),
        ("{0}.metric=grad_norm", "Is a lower or a higher grad_norm better?"),
    ],
)
def test_a_wrong_or_unknown_direction_is_refused(plugin, words, said):
    given = f"eval.every=1 {{0}}.enabled=true {words}".format(f"plugins.{plugin}")
    assert said in refusal(*given.split())


@pytest.mark.slow
def test_the_best_accuracy_is_the_highest(tmp_path):
    rows = [{"text": "ab"[n % 2] * (n + 1), "label": n % 2} for n in range(12)]
    data = save_records(tmp_path / "rows.jsonl", rows)
    words = [f"data.train={data}", f"data.eval={data}", "task=classify", "eval.every=1"]
    for plugin in ("keep_best", "early_stop"):
        words += [f"plugins.{plugin}.enabled=true", f"plugins.{plugin}.metric=eval_accuracy"]
    run = tiny_run(*words, "train.steps=6", "schedule=constant", "optimizer.lr=1e-4")
    accuracies = [line["eval_accuracy"] for line in read_metrics(run.dir)]
    reports = run.summary["plugins"]
    assert reports["keep_best"]["value"] == reports["early_stop"]["best"] == max(accuracies)
    assert min(accuracies) < max(accuracies)
