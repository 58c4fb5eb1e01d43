"""Runs that train on a stream, from a real S3-compatible server and from a disk."""

import json
import math
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from isotrain import RunFailed, RunStopped, UserError
from isotrain.cli.main import main
from isotrain.data.files import pieces, shard_files
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.corpus import save_shards
from support.daemons import s3_server
from support.faults import local_plugin
from support.hosts import free_port
from support.reference import read_metrics

pytestmark = pytest.mark.slow

# Small pieces make a short run cross windows and epochs.
WATCH = """
    import json, re
    from isotrain.data.files import pieces, shard_files

    pieces.PIECE_BYTES, pieces._PAUSES, shard_files._READ_AHEAD = 200, (0,), 200

    @hookimpl
    def transform_batch(batch, run):
        text = " ".join(run.tokenizer.batch_decode(batch.inputs["input_ids"]))
        with open(run.dir / "seen", "a") as file:
            print(*re.findall(r"row (\\d+)", text), file=file, flush=True)

    @hookimpl
    def after_step(run):
        if run.step == int(os.environ.get("KILL_AT", 0)) and run.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name in ("PIECE_BYTES", "_PAUSES"):  # This process loads the plugin too.
        monkeypatch.setattr(pieces, name, getattr(pieces, name))
    monkeypatch.setattr(shard_files, "_READ_AHEAD", shard_files._READ_AHEAD)
    words = "data.stream=true train.steps=20 train.global_batch=10 checkpoint.every=1"
    return [*words.split(), *local_plugin(tmp_path, "watch", WATCH)]


def curve(run):
    return [
        (line["tokens"], pytest.approx(line["loss"], abs=1e-4)) for line in read_metrics(run.dir)
    ]


def seen(run):
    return sorted(map(int, (run.dir / "seen").read_text().split()))


def test_s3_gives_the_same_rows_on_one_and_three_ranks_and_across_kills(tmp_path, job, monkeypatch):
    pytest.importorskip("s3fs")
    (tmp_path / "s3").mkdir()
    save_shards(tmp_path / "s3/corpus", 10, 20)
    job += ["data.train=s3://corpus/*.jsonl"]
    with s3_server(tmp_path / "s3", free_port()) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        one, three = tiny_run(*job), tiny_run(*job, "cluster.devices=3")
        assert seen(one) == seen(three) == list(range(200))
        assert curve(three) == curve(one)

        job += [f"run.dir={tmp_path / 'killed'}"]
        for step, devices in ((3, 3), (10, 1)):
            monkeypatch.setenv("KILL_AT", str(step))
            with pytest.raises(RunFailed):
                tiny_run(*job, f"cluster.devices={devices}")
        monkeypatch.delenv("KILL_AT")
        monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "a new host's"))
        resumed = tiny_run(*job, "cluster.devices=2")
    assert curve(resumed) == curve(one)
    assert resumed.summary["stream"][0]["rows"] == 200


def test_a_failed_read_stops_every_rank_and_the_run_goes_on_later(tmp_path, job):
    corpus = save_shards(tmp_path / "corpus", 1, 200)
    lose = """
        @hookimpl
        def before_training(run):
            import psutil
            from isotrain.data.files import pieces
            read = pieces._Reader.read

            def failing(self, offset):
                if offset > 2000:
                    raise ConnectionError("the line is down")
                return read(self, offset)

            for helper in psutil.Process().children():  # They would still read the store.
                helper.kill()
            pieces._Reader.read = failing
    """
    job += [f"data.train={corpus}", "checkpoint.every=null"]
    here = [f"run.dir={tmp_path / 'run'}", "cluster.devices=2"]
    with pytest.raises(RunFailed, match=r"the line is down.\s+The same command goes on after step"):
        tiny_run(*job, *here, *local_plugin(tmp_path, "lose", lose))
    (saved,) = (tmp_path / "run/checkpoints").glob("step-*")
    assert json.loads((saved / "manifest.json").read_text())["step"] > 1
    assert curve(tiny_run(*job, *here)) == curve(tiny_run(*job))

    save_shards(corpus, 2, 200)
    with pytest.raises(UserError, match="content of the training data has changed"):
        tiny_run(*job, *here, "train.steps=30")


@pytest.mark.parametrize("stream", [True, False])
def test_tokens_set_the_length(tmp_path, stream):
    corpus = save_shards(tmp_path / "corpus", 2, 100)
    words = f"data.train={corpus} data.stream={stream} data.pack=true data.seq_len=64"
    records = read_metrics(tiny_run(*words.split(), "train.tokens=5000").dir)
    assert len(records) == math.ceil(5000 / 7 / 64)
    assert sum(line["input_tokens"] for line in records) == pytest.approx(5000, rel=0.1)


def test_verify_data_and_eval_know_a_stream(tmp_path, capsys):
    corpus = save_shards(tmp_path / "corpus", 2, 30)
    job = [f"data.train={corpus}", "data.stream=true", f"data.eval={corpus}/0.jsonl"]
    assert check_layouts(*job, layouts=LAYOUTS[:1]) == {LAYOUTS[0]: "matches"}
    run = tiny_run(*job, "train.global_batch=1")
    capsys.readouterr()
    assert main(["data", "--json", "--rows", "3", *job]) == 0
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    lengths = [line["input_tokens"] for line in read_metrics(run.dir)]
    assert [len(row["input_ids"]) for row in rows] == lengths
    assert main(["eval", str(run.dir), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(
        run.summary["eval_loss"]
    )


@pytest.fixture
def served(tmp_path):
    """A corpus at an http address on loopback. While `down` exists, connections are dropped."""
    pytest.importorskip("aiohttp")
    corpus, down = save_shards(tmp_path / "corpus", 1, 200), tmp_path / "down"

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if not down.exists():
                content = (corpus / "0.jsonl").read_bytes()
                first, last = re.findall(r"\d+", self.headers["Range"] or f"0-{len(content)}")
                part = content[int(first) : int(last) + 1]
                self.send_response(206 if self.headers["Range"] else 200)
                self.send_header("Content-Length", str(len(part)))
                self.end_headers()
                self.wfile.write(part)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=corpus)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"data.train=http://127.0.0.1:{server.server_port}/0.jsonl"
        server.shutdown()


def outage(folder, ending):
    """The store goes down once, after step 3. `ending` runs when the run saves."""
    body = f"""
        import pathlib, threading

        DOWN, BEGAN = pathlib.Path("{folder}/down"), pathlib.Path("{folder}/began")

        @hookimpl
        def after_step(run):
            if run.step == 3 and not BEGAN.exists():
                BEGAN.touch(), DOWN.touch()

        @hookimpl
        def save_state(run):
            if DOWN.exists() and run.rank == 0:
                {ending}
    """
    return [*local_plugin(folder, "outage", body), "checkpoint.every=null", "data.workers=1"]


@pytest.mark.parametrize(
    ("ending", "words", "said"),
    [
        ("threading.Timer(1, DOWN.unlink).start()", ["cluster.devices=2"], "keeps trying for 15"),
        ("DOWN.unlink()", ["data.outage_minutes=0", "cluster.restarts=1"], "Restart 1 of 1"),
    ],
    ids=["waited out", "restarted"],
)
def test_an_outage_changes_nothing(tmp_path, job, served, capfd, ending, words, said):
    run = tiny_run(*job, served, *words, *outage(tmp_path, ending))
    assert said in capfd.readouterr().err
    assert curve(run) == curve(tiny_run(*job, served))


def test_a_run_that_waits_for_its_store_can_be_stopped(tmp_path, job, served):
    stopping = outage(tmp_path, "signal.raise_signal(signal.SIGTERM)")
    with pytest.raises(RunStopped, match=r"after step \d+, with its state saved"):
        tiny_run(*job, served, *stopping)
