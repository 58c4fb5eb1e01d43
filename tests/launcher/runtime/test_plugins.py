import pytest

from isotrain import Mark, PluginError, UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.runtime.plugin_manager import Plugins
from support.plugin_packages import HEADER, is_imported, refusal, write

FREEZE = """
@dataclass
class Options:
    pattern: str = option("embed", "What to freeze.")
    share: float = option(1.0, "", above=0, maximum=1)

@hookimpl
def check_config(config):
    return ["the pattern is bad"] if config.plugins.freeze.pattern == "bad" else []
"""


def test_a_third_partys_plugin_is_imported_only_when_named(add):
    package = add("freeze", FREEZE + 'ENABLED = "auto"')
    assert "freeze" not in compose([]).plugins
    assert not is_imported(package)
    config = compose(["plugins.freeze={}"])
    assert config.plugins["freeze"].enabled is False
    assert "freeze" not in Plugins(config).names


def test_options_are_typed_and_checked(add):
    add("freeze", FREEZE)
    on = "plugins.freeze.enabled=true"
    config = compose([on, "plugins.freeze.pattern=1.10", "plugins.freeze.share=5e-1"])
    assert (config.plugins.freeze.pattern, config.plugins.freeze.share) == ("1.10", 0.5)
    assert "freeze" in Plugins(config).names
    assert "Did you mean plugins.freeze.pattern?" in refusal(on, "plugins.freeze.patern=x")
    assert "at most 1" in refusal(on, "plugins.freeze.share=2")
    assert "Use true, false or auto" in refusal("plugins.freeze.enabled=flase")
    assert "Did you mean freeze?" in refusal("plugins.freez.enabled=true")
    assert "Use plugins.freeze.enabled=true" in refusal("plugins.freeze=true")
    assert refusal(on, "plugins.freeze.pattern=bad") == "Plugin freeze: the pattern is bad"


def test_an_option_of_a_plugin_that_is_off_is_refused_unless_enabled_is_said(add, tmp_path):
    add("freeze", FREEZE)
    assert "Add plugins.freeze.enabled=true" in refusal("plugins.freeze.pattern=bad")
    config = compose(["plugins.freeze.pattern=bad", "plugins.freeze.enabled=false"])
    assert "freeze" not in Plugins(config).names


def test_an_option_without_a_default_is_needed_only_when_the_plugin_is_on(add):
    add("needy", "@dataclass\nclass Options:\n    size: int")
    assert "plugins.needy.size has no default" in refusal("plugins.needy.enabled=true")
    assert "Add plugins.needy.enabled=true" in refusal("plugins.needy.size=2")
    assert "needy" not in Plugins(compose(["plugins.needy.enabled=false"])).names
    assert compose(["plugins.needy={enabled:true,size:2}"]).plugins.needy.size == 2


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import not_there", "fails to import: ModuleNotFoundError: No module named 'not_there'"),
        ("raise SystemExit(3)", "fails to import"),
        ("def broken(:", "SyntaxError"),
        ("API_VERSION = 2", "wants plugin API version 2"),
        ("@hookimpl\ndef after_stepp(run): ...", "is not a hook. Did you mean after_step?"),
        ("@hookimpl\ndef after_step(metric): ...", "has no argument metric. It offers metrics"),
        ("def after_step(metrics): ...", "Add @hookimpl"),
        ("@hookimpl(wrapper=True)\ndef report(run): ...", "never yields"),
        ("class A:\n    @hookimpl\n    def close(self, rum): ...", "has no argument rum"),
        ("@hookimpl\ndef close(): ...\nclass A:\n    close = close", "the module and A each have"),
        ("from isotrain import hookspec\n@hookspec\ndef report(run): ...", "declared already"),
        ("class Options:\n    x = 1", "Add @dataclass"),
        ("@dataclass\nclass Options:\n    enabled: int = 1", "already has the option enabled"),
        ("@dataclass\nclass Options:\n    names: set[str] = None", "cannot hold Options.names"),
        ("MARK = 'layout'", "Use a member of isotrain.Mark"),
    ],
)
def test_a_broken_plugin_is_named_and_breaks_no_other_run(add, capsys, code, expected):
    add("faulty", code)
    message = refusal("plugins.faulty.enabled=true")
    assert "Plugin faulty" in message
    assert expected in message
    assert "faulty" not in Plugins(compose(["plugins.faulty.enabled=false"])).names
    assert main(["plugins"]) == 0
    assert f"faulty: BROKEN\n  {message}" in capsys.readouterr().out


def test_two_packages_with_one_plugin_name_are_both_named(add):
    add("twin", distribution="first")
    add("twin", distribution="second")
    assert "claimed by first and second" in refusal("plugins.twin.enabled=true")


def test_the_listing_gives_version_hooks_and_options(add, capsys):
    add("freeze", FREEZE)
    assert main(["plugins", "freeze"]) == 0
    text = capsys.readouterr().out
    assert "freeze (isotrain_freeze 1.2.3): changes the result" in text
    assert "hooks: check_config" in text
    assert "plugins.freeze.pattern=embed  (text)  What to freeze." in text


def test_a_plugin_brings_recipes_and_groups_without_being_imported(add, capsys):
    package = add("freeze", FREEZE)
    write(package / "recipes/cold.yaml", "# Cold.\ndefaults: [tiny, {size: big}]")
    write(package / "recipes/tiny.yaml", "defaults: [tiny]\ntrain: {seed: 9}")
    write(package / "conf/size/big.yaml", "model: {config: {hidden_size: 512}}")
    write(package / "conf/optimizer/heavy.yaml", "name: sgd\nmomentum: 0.9")
    assert compose(["recipe=cold"]).model.config["hidden_size"] == 512
    assert [compose([f"recipe={name}"]).train.seed for name in ("tiny", "freeze/tiny")] == [0, 9]
    config = compose(["optimizer.momentum=0.5", "size=big", "optimizer=heavy"])
    assert (config.optimizer.name, config.optimizer.momentum) == ("sgd", 0.5)
    assert config.model.config["hidden_size"] == 512
    assert main(["recipes"]) == 0
    assert ["cold", "Cold."] in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert not is_imported(package)


def test_a_local_file_named_in_a_recipe_is_on_and_is_read_anew(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "r.yaml", "defaults: [tiny]\nplugins: {freeze: {file: mine.py}}")
    assert "mine.py is not a file" in refusal("recipe=r.yaml")
    for default in ("embed", "other"):
        write(tmp_path / "mine.py", HEADER + FREEZE.replace("embed", default))
        section = compose(["recipe=r.yaml"]).plugins.freeze
        assert (section.enabled, section.pattern) == (True, default)


def test_order_is_declared_and_ties_go_by_name(local):
    hook = "\n@hookimpl\ndef transform_model(model): model.append({!r})"
    plugins = local(
        c=hook.format("c"),
        b="LAYOUT_ONLY = True" + hook.format("b"),
        z="ORDER = 1" + hook.format("z"),
        a="MARK = Mark.NEITHER\n@hookimpl\ndef transform_model(): ...",
        idle="@hookimpl(optionalhook=True)\ndef from_a_later_release(x): ...",
    )
    assert plugins.names == ("z", "a", "b", "c", "idle")
    assert plugins.implementers("transform_model") == ["z", "a", "b", "c"]
    assert plugins.chain("transform_model", "model", model=[], run=None) == ["z", "b", "c"]
    assert plugins.chain("transform_model", "model", skip=["b"], model=[], run=None) == ["z", "c"]
    assert plugins.call("idle", "transform_model", model=[], run=None) is None
    assert [plugins.mark(name) for name in "abc"] == [Mark.NEITHER, Mark.LAYOUT, Mark.MEANING]


def test_an_argument_with_a_default_is_still_passed(local):
    plugins = local(mine="@hookimpl\ndef report(run=None): return {'run': run}")
    assert plugins.hook.report(run="the run") == [{"run": "the run"}]


def test_an_error_names_the_plugin_and_the_hook(local):
    plugins = local(
        crash="@hookimpl\ndef report(): 1 / 0",
        refuse="@hookimpl\ndef close(): raise UserError('Set x.')",
    )
    with pytest.raises(PluginError, match="Plugin crash failed in report: ZeroDivision") as caught:
        plugins.hook.report(run=None)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(UserError, match=r"^Set x\.$"):
        plugins.hook.close(run=None)
