"""Folders, globs and Hub datasets. The Hub is a stand-in: no test here uses the network."""

from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest

from isotrain import UserError
from isotrain.testing import tiny_run
from support.corpus import prepared, save_records, texts
from support.faults import local_plugin


def commit_of(name, revision=None, timeout=None):
    return SimpleNamespace(sha=f"commit of {revision or 'main'}")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Works in a folder that holds notes/, and returns the calls that reached the Hub."""
    monkeypatch.chdir(tmp_path)
    Path("notes/more").mkdir(parents=True)
    for name in ("part10.txt", "part2.txt", "README.md", "a.png", ".hidden.txt", "more/[x].txt"):
        Path("notes", name).write_text(name)
    save_records(Path("notes/z.jsonl"), [{"prompt": "z", "completion": "!"}])
    splits = {"train": ["a", "b"], "test": ["c"]}
    calls = []

    def load_dataset(path, name=None, split=None, revision=None, data_files=None):
        calls.append((path, name, split, revision))
        if path != "owner/stories":
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{path}' doesn't exist")
        found = {key: datasets.Dataset.from_dict({"text": rows}) for key, rows in splits.items()}
        return found[split] if split else datasets.DatasetDict(found)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(huggingface_hub, "dataset_info", commit_of)
    return calls


def words(rows):
    return [text.removesuffix("<|eos|>") for text in texts(rows)]


def test_a_folder_gives_its_data_files_in_natural_order():
    Path("notes/more/up").symlink_to("..")
    data = prepared("notes")
    assert words(data.train) == ["more/[x].txt", "part2.txt", "part10.txt", "z!"]
    assert any("README.md and 1 more" in note and "skipped" in note for note in data.notes)


def test_globs_lists_and_names_that_look_like_globs():
    assert words(prepared("notes/part*.txt").train) == ["part2.txt", "part10.txt"]
    assert words(prepared(["notes/more/[x].txt", "**/*.png"]).train) == ["more/[x].txt", "a.png"]


def test_each_item_may_be_read_in_its_own_way():
    save_records(Path("qa.txt"), [{"q": "a", "a": "b"}])
    options = {"format": "json", "columns": {"prompt": "q", "completion": "a"}, "prefix": "Q: "}
    items = [{"path": "qa.txt", **options}, "notes/z.jsonl"]
    assert words(prepared(items).train) == ["Q: ab", "z!"]
    assert any("looks like JSON Lines" in note for note in prepared("qa.txt").notes)


def test_a_hub_dataset_gives_its_splits(hub):
    data = prepared("owner/stories", eval="hf:owner/stories")
    assert (words(data.train), words(data.eval[""])) == (["a", "b"], ["c"])
    assert data.train.origin(1) == "owner/stories (train), row 2"
    part = {"path": "owner/stories", "subset": "en", "split": "test", "revision": "v1"}
    again = prepared([part])
    assert words(again.train) == ["c"] and again.counts["cached"]
    assert hub[-1] == ("owner/stories", "en", "test", "commit of v1")
    with pytest.raises(UserError, match="no such file or folder, and it did not load as a Hub"):
        prepared("owner/storeis")


def test_a_saved_dataset_is_never_evaluated_on_its_training_split():
    rows = datasets.Dataset.from_dict({"text": ["saved"]})
    datasets.DatasetDict(train=rows).save_to_disk("saved")
    assert words(prepared("saved").train) == ["saved"]
    with pytest.raises(UserError, match=r"no split named validation.* It has train"):
        prepared("saved", eval="saved")


def test_a_datasets_image_column_is_refused_as_a_files_is():
    image = {"bytes": b"no decoder can open this", "path": None}
    rows = datasets.Dataset.from_list([{"prompt": "a", "completion": "b", "image": image}])
    rows.cast_column("image", datasets.Image()).save_to_disk("saved")
    with pytest.raises(UserError, match='row 1: "image" holds what the text is about'):
        prepared("saved")
    assert words(prepared("saved", ignore_columns=["image"]).train) == ["ab"]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("notes/prat2.txt", "Did you mean notes/part2.txt?"),
        ("ntoes/more", "Did you mean notes/more?"),
        ("Notes", "Did you mean notes?"),
        ("notes/nothing", ""),
        ("elsewhere/train.jsonl", ""),
        ("imdb", "hf:imdb"),
        ("a.txt,b.txt", "[a.txt,b.txt]"),
    ],
)
def test_a_mistyped_path_never_reaches_the_hub(hub, name, hint):
    with pytest.raises(UserError, match="no such file") as refusal:
        prepared(name)
    assert hint in str(refusal.value) and not hub


def test_all_mistakes_are_reported_together():
    Path("empty").mkdir()
    mistakes = {
        "no file matches": "*.csv",
        "holds no": "empty",
        "only built-in data": "builtin:docs",
        "Did you mean `weight`": {"path": "notes", "wieght": 1},
        "0 or more": {"path": "notes", "weight": -1},
        "names no file": {"weight": 1},
        "`split` does not apply": {"path": "notes", "split": "train"},
        "not a known encoding": {"path": "notes", "encoding": "klingon"},
    }
    with pytest.raises(UserError) as refusal:
        prepared(list(mistakes.values()), eval=5.0)
    for words, message in zip([*mistakes, "fraction"], refusal.value.messages, strict=True):
        assert words in message


@pytest.mark.slow
def test_a_resume_reads_the_commit_that_the_run_began_with(tmp_path, monkeypatch):
    body = """
        import types, datasets, huggingface_hub

        def load_dataset(path, revision=None, **_):
            rows = {"text": [f"{revision or os.environ['MAIN']} {n}" for n in range(9)]}
            return datasets.DatasetDict(train=datasets.Dataset.from_dict(rows))

        datasets.load_dataset = load_dataset
        found = lambda *_, **__: types.SimpleNamespace(sha=os.environ["MAIN"])
        huggingface_hub.dataset_info = found
    """
    job = ["data.train=owner/stories", *local_plugin(tmp_path, "hub", body)]
    monkeypatch.setenv("MAIN", "first")
    began = tiny_run(*job, "run.dir=old").summary["identity"]
    monkeypatch.setenv("MAIN", "second")
    assert tiny_run(*job, "run.dir=old", "train.steps=4").summary["identity"] == began
    assert tiny_run(*job, "run.dir=new").summary["identity"] != began
