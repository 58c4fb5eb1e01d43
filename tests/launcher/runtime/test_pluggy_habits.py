"""pluggy's own features work in plugins: call order, wrappers, classes and declared hooks."""

import json

import pytest
import torch

from isotrain import PluginError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.runtime.plugin_manager import Plugins
from isotrain.testing import tiny_run
from support.plugin_packages import HEADER, refusal, write

APPEND = "@hookimpl({})\ndef after_step(metrics): metrics.append({!r})"
DECLARES = """
from isotrain import hookspec

@hookspec
def bonus(step):
    '''Return a number to log.'''

@hookimpl
def after_step(metrics, run):
    metrics["bonus"] = sum(run.hook.bonus(step=run.step))
"""
COUNTS = """
class Counter:
    ORDER = 7

    def __init__(self):
        self.steps = 0

    @hookimpl
    def after_step(self):
        self.steps += 1

    @hookimpl
    def report(self):
        return {"steps": self.steps}
"""


def test_tryfirst_and_trylast_outrank_the_order_for_their_hook(local):
    plugins = local(
        a="ORDER = 1\n" + APPEND.format("trylast=True", "a"),
        b=APPEND.format("", "b"),
        c=APPEND.format("", "c"),
        d="ORDER = 999\n" + APPEND.format("tryfirst=True", "d"),
    )
    plugins.hook.after_step(metrics=(calls := []), run=None)
    assert calls == plugins.implementers("after_step") == ["d", "b", "c", "a"]


@pytest.mark.parametrize("kind", ["wrapper", "hookwrapper"])
def test_a_wrapper_runs_once_around_all_the_others(local, kind):
    wrapper = f"""
    @hookimpl({kind}=True)
    def after_step(metrics):
        metrics.append("(")
        yield
        metrics.append(")")
    """
    plugins = local(a=APPEND.format("", "a"), b=APPEND.format("", "b"), w=wrapper)
    plugins.hook.after_step(metrics=(calls := []), run=None)
    assert "".join(calls) == "(ab)"


def test_a_wrapper_changes_a_chained_or_a_first_result(local):
    step = "@hookimpl\ndef transform_model(model): model.add_module({!r}, None)"
    wrapper = """
    @hookimpl(wrapper=True)
    def transform_model(): return (yield).eval()

    @hookimpl(wrapper=True)
    def loss_denominator(): return 2 * (yield)
    """
    rows = "\n@hookimpl\ndef loss_denominator(rows): return rows"
    plugins = local(a=step.format("a") + rows, b=step.format("b"), w=wrapper)
    model = plugins.chain("transform_model", "model", model=torch.nn.Module(), run=None)
    assert list(model._modules) == ["a", "b"] and not model.training
    assert plugins.hook.loss_denominator(rows=3, tokens=50, run=None) == 6


def test_answers_keep_their_plugins_names_through_a_wrapper(local):
    same = "@hookimpl\ndef report(): return {'same': 1}"
    wrapper = "@hookimpl(wrapper=True)\ndef report(): return [{'own': 1}, *(yield)]"
    answers = local(a=same, b=same, w=wrapper).by_plugin("report", run=None)
    assert answers == {"w": {"own": 1}, "a": {"same": 1}, "b": {"same": 1}}


def test_an_error_names_its_plugin_and_not_the_wrapper_around_it(local):
    wrapper = """
    @hookimpl(wrapper=True)
    def close(): return (yield)

    @hookimpl(wrapper=True)
    def report(): return (yield)[5]
    """
    plugins = local(crash="@hookimpl\ndef close(): 1 / 0", w=wrapper)
    with pytest.raises(PluginError, match="Plugin crash failed in close"):
        plugins.hook.close(run=None)
    with pytest.raises(PluginError, match="Plugin w failed in report: IndexError"):
        plugins.hook.report(run=None)


def test_a_class_has_one_instance_for_each_config(add):
    add("counter", COUNTS)
    config = compose(["plugins.counter.enabled=true"])
    assert Plugins(config).names[0] == "counter"
    Plugins(config, ["counter"]).hook.after_step(metrics={}, run=None)
    assert Plugins(config, ["counter"]).hook.report(run=None) == [{"steps": 1}]
    other = compose(["plugins.counter.enabled=true"])
    assert Plugins(other, ["counter"]).hook.report(run=None) == [{"steps": 0}]


def test_a_hook_of_another_plugin_needs_that_one_or_optionalhook(add, capsys):
    add("host", DECLARES)
    add("guest", "@hookimpl\ndef bonus(step): return step")
    add("shy", "@hookimpl(optionalhook=True)\ndef bonus(steps): return steps")
    assert "If another plugin declares it" in refusal("plugins.guest.enabled=true")
    assert "shy" in Plugins(compose(["plugins.shy.enabled=true"])).names
    wrong = refusal("plugins.shy.enabled=true", "plugins.host.enabled=true")
    assert "bonus has no argument steps. It offers step." in wrong
    assert main(["plugins", "guest"]) == 0
    assert "hooks: bonus" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_with_a_class_and_a_hook_that_a_plugin_declares(tmp_path):
    guest = "@hookimpl\ndef bonus(step): return 10 * step"
    codes = {"counter": COUNTS, "host": DECLARES, "guest": guest}
    files = {name: write(tmp_path / f"{name}.py", HEADER + code) for name, code in codes.items()}
    run = tiny_run(*(f"plugins.{name}.file={file}" for name, file in files.items()))
    lines = (run.dir / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["bonus"] for line in lines] == [10, 20, 30]
    assert run.summary["plugins"]["counter"] == {"steps": 3}
