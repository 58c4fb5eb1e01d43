import pytest

import isotrain
from support import tiny
from support.hosts import Launcher, survivors
from support.reference import Meaning


@pytest.fixture(scope="session")
def meaning(tmp_path_factory):
    """23 rows in batches of 7, so that nothing divides and an epoch ends on 2 rows."""
    folder = tmp_path_factory.mktemp("inputs")
    model = tiny.save_model(folder / "model")
    return Meaning(model, tiny.save_rows(folder / "rows.jsonl", tiny.make_rows(23)), steps=6)


@pytest.fixture(scope="session")
def job(meaning):
    # Two plugins would stand down beside a planted fault, and those runs would round differently.
    fixed = ["cluster.threads=1", "run.tensorboard=false"]
    fixed += ["plugins.unpad.enabled=false", "plugins.fused_layers.enabled=false"]
    return [*meaning.overrides(), *fixed]


@pytest.fixture(scope="session")
def unbroken(job, tmp_path_factory):
    """The folder of that job on two ranks, undisturbed."""
    folder = tmp_path_factory.mktemp("unbroken")
    return isotrain.train([*job, "cluster.devices=2", f"run.dir={folder}"]).dir


@pytest.fixture
def start(job, tmp_path):
    """Starts the job on two ranks in `tmp_path/run`. Afterwards no process may be left."""
    launchers = []

    def start(*overrides, **options):
        arguments = ["train", *job, "cluster.devices=2", "run.dir=run", *overrides]
        launchers.append(Launcher(arguments, cwd=tmp_path, **options))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.close()
    assert not survivors(tmp_path)
