import dataclasses
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain import Config, Mark, UserError, option
from isotrain.compose.compose import compose
from isotrain.config import convert
from isotrain.config.sections.training import EvalConfig
from isotrain.runtime.runs.naming import default_run_dir
from support.plugin_packages import HEADER, write

PLUGIN = """
import enum
from pathlib import Path

class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"

@dataclass
class Inner:
    depth: int = 1

@dataclass
class Options:
    side: Side = Side.LEFT
    folder: Path | None = None
    sizes: tuple[int, ...] = ()
    inner: Inner | None = None
    loosely_typed: str = None
    limit: float = float("inf")
    verbose: bool = option(False, "", mark=Mark.NEITHER)
"""
BASE = compose(["model.name=org/model", "data.train=a.txt"])


@pytest.fixture
def with_plugin(tmp_path):
    file = write(tmp_path / "mine.py", HEADER + PLUGIN)
    options = ["side=right", "folder=1.10", "sizes=[1,2]", "inner.depth=3"]
    return [f"plugins.mine.{word}" for word in (f"file={file}", *options)]


def test_a_config_survives_every_round_trip(tmp_path, with_plugin):
    config = compose([*with_plugin, "optimizer=sgd", "schedule=wsd", "train.epochs=2"])
    mine = config.plugins.mine
    assert (mine.side.name, mine.folder, mine.sizes) == ("RIGHT", Path("1.10"), (1, 2))
    assert mine.inner.depth == 3
    saved = write(tmp_path / "config.yaml", convert.saved_text(config))
    assert pickle.loads(pickle.dumps(config)) == config
    assert convert.from_dict(convert.to_dict(config)) == config
    assert convert.load_saved(saved) == config
    assert compose([f"recipe={saved}"]) == config
    assert dataclasses.replace(mine, enabled=False).sizes == (1, 2)


PIECES = ["${", "}", "\\", "1e5", "null", "???", "[", "]", "'", '"', "\n", " ", ": ", "é", "\x85"]


@pytest.mark.slow
@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=8, max_size=8))
def test_any_text_survives_saving(tmp_path_factory, texts):
    model = dataclasses.replace(BASE.model, add_tokens=texts, config={"texts": texts})
    config = dataclasses.replace(BASE, model=model)
    saved = tmp_path_factory.getbasetemp() / "any_text.yaml"
    saved.write_text(convert.saved_text(config), encoding="utf-8")
    assert convert.load_saved(saved) == config
    assert compose([f"recipe={saved}"]) == config


def test_the_saved_form_has_no_per_host_keys_or_unused_plugins(with_plugin):
    words = ["cluster=ssh", "cluster.nodes=[a,b]", "run.dir=here", "plugins.mine.enabled=false"]
    saved = convert.saved_form(compose([*with_plugin, *words, "plugins.host_split.enabled=false"]))
    assert saved["cluster"]["hosts"] == 2
    assert not {"name", "nodes", "host_rank", "address"} & set(saved["cluster"])
    assert "dir" not in saved["run"]
    assert saved["plugins"] == {"host_split": {"enabled": False}}


def test_a_run_whose_plugin_is_gone_can_still_be_read(tmp_path, with_plugin):
    from isotrain.runtime.plugin_manager import Plugins

    saved = write(tmp_path / "config.yaml", convert.saved_text(compose(with_plugin)))
    (tmp_path / "mine.py").unlink()
    config = pickle.loads(pickle.dumps(convert.load_saved(saved)))
    assert convert.flatten(config)["plugins.mine.side"] == "right"
    with pytest.raises(UserError, match=r"mine\.py is not a file"):
        Plugins(config)


def test_marks(with_plugin):
    config = compose(with_plugin)
    marks = {
        Mark.MEANING: ["optimizer.momentum", "model.config.x", "plugins.mine.inner.depth"],
        Mark.LAYOUT: ["parallel.zero", "deepspeed.a.b", "plugins.host_split.enabled"],
        Mark.NEITHER: ["run.dir", "cluster.partition", "plugins.mine.verbose"],
    }
    for mark, keys in marks.items():
        assert [convert.mark_of(config, key) for key in keys] == [mark] * len(keys)


def test_only_meaning_counts_as_a_difference(with_plugin):
    old = compose(with_plugin)
    harmless = ["parallel.zero=2", "plugins.mine.verbose=true", "plugins.host_split.enabled=false"]
    new = compose([*with_plugin, *harmless, "train.seed=1", "plugins.mine.side=left"])
    assert convert.meaning_differences(old, new) == {
        "train.seed": (0, 1),
        "plugins.mine.side": ("right", "left"),
    }
    assert convert.meaning_differences(old, compose([])) == {"plugins.mine.enabled": (True, False)}


def test_the_default_folder_follows_the_config_but_not_the_host():
    hosts = ["cluster.hosts=2", "cluster.address=a:1"]
    first = default_run_dir(compose(hosts))
    assert default_run_dir(compose([*hosts, "cluster.host_rank=1"])) == first
    assert default_run_dir(compose([*hosts, "train.seed=1"])) != first


def test_a_later_releases_new_keys_do_not_move_the_default_folder():
    @dataclasses.dataclass(frozen=True)
    class LaterEval(EvalConfig):
        rows: int = option(100, "")

    @dataclasses.dataclass(frozen=True)
    class LaterConfig(Config):
        more: LaterEval = dataclasses.field(default_factory=LaterEval)

    later = LaterConfig(**vars(BASE) | {"eval": LaterEval()})
    assert default_run_dir(later) == default_run_dir(BASE)


def test_a_name_cannot_lead_out_of_runs():
    assert default_run_dir(compose(["run.name=../../x y"])).parent == Path("runs")


def test_a_plugin_that_breaks_after_compose_fails_only_the_runs_that_use_it(tmp_path, with_plugin):
    on = pickle.dumps(compose(with_plugin))
    off = pickle.dumps(compose([*with_plugin, "plugins.mine.enabled=false"]))
    write(tmp_path / "mine.py", "")
    assert pickle.loads(off).plugins.mine.enabled is False
    with pytest.raises(UserError, match=r"no longer accepts plugins\.mine\.side"):
        pickle.loads(on)
