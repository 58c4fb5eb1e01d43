import pytest

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.config.convert import saved_text
from isotrain.runtime.runs import folder as run_folder


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_claim_that_writes_nothing_leaves_nothing(tmp_path):
    with pytest.raises(UserError, match="refused"), run_folder.claim(tmp_path / "runs/new"):
        raise UserError("refused")
    with run_folder.claim(tmp_path):
        pass
    assert tmp_path.is_dir() and not snapshot(tmp_path)


@pytest.mark.parametrize(
    "names",
    [["notes.txt"], ["config.yaml"], ["config.yaml", "checkpoints/a.pt"], ["logs/a"], ["model/a"]],
)
def test_a_folder_of_something_else_is_refused_untouched(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("model: mine\n")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="not an Isotrain run"), run_folder.claim(tmp_path):
        pass
    assert snapshot(tmp_path) == before


def test_a_copied_config_is_a_recipe_and_not_a_run(tmp_path):
    (tmp_path / "config.yaml").write_text(saved_text(compose([])))
    with pytest.raises(UserError, match="not an Isotrain run"):
        run_folder.check(tmp_path)


@pytest.mark.parametrize(("name", "message"), [("file", "is a file"), ("file/run", "Cannot use")])
def test_a_file_in_the_way_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message), run_folder.claim(tmp_path / name):
        pass


def test_one_launch_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_SECONDS", 0)
    with run_folder.claim(tmp_path):
        run_folder.begin(tmp_path, saved_text(compose([])))
        for _ in range(2):  # a refused launch must not release the lock
            with pytest.raises(UserError, match="Another launch"), run_folder.claim(tmp_path):
                pass
    with run_folder.claim(tmp_path):
        assert not run_folder.is_complete(tmp_path)
