"""`isotrain compare`, on one real run and on folders written here."""

import json
import re
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain import IsotrainError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.config.convert import saved_text
from isotrain.testing import tiny_run
from isotrain_plugins.compare.chart import chart, thinned
from support.faults import local_plugin, stop_after
from support.hosts import Launcher

MARKUP = "<script>alert(1)</script>\"'><img src=x onerror=alert(2)>&amp;"


def write_run(folder, *overrides, losses=(3.0, 1.0, 2.0), finished=True, plugins=None):
    (folder / "logs").mkdir(parents=True)
    (folder / "config.yaml").write_text(saved_text(compose(list(overrides))))
    lines = [
        {"step": step, "loss": loss, "input_tokens": 500, "step_seconds": 9 if step == 1 else 0.25}
        for step, loss in enumerate(losses, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    summary = {"peak_memory_bytes": 3 * 2**29, "plugins": plugins or {}}
    (folder / "summary.json").write_text(json.dumps(summary))
    if not finished:
        (folder / ".unfinished").touch()
    return folder


@pytest.fixture
def compare(capsys, monkeypatch):
    """Gives each printed line as its cells."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        capsys.readouterr()
        assert main(["compare", *map(str, arguments)]) == 0
        return [re.split(r" {2,}", line) for line in capsys.readouterr().out.splitlines()]

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def test_a_real_run_shows_its_summary(compare):
    run = tiny_run()
    summary = run.summary
    (_, row) = compare(run.dir)
    assert row[1:4] == ["finished", "3", f"{summary['loss']:.4f}"]
    assert row[5:8] == [
        f"{summary['eval_loss']:.4f}",
        f"{summary['best_eval_loss']:.4f}",
        f"{summary['throughput']['tokens_per_second']:,.0f}",
    ]


def test_only_what_differs_is_shown_with_its_mark(tmp_path, compare):
    first = write_run(tmp_path / "a", "plugins.host_split.enabled=false")
    second = write_run(tmp_path / "b", "optimizer=sgd", "optimizer.lr=4e-3", "parallel.zero=2")
    assert compare(first, second) == [
        ["setting", "changes", "a", "b"],
        ["optimizer.name", "meaning", "adamw", "sgd"],
        ["parallel.zero", "layout", "0", "2"],
        ["plugins.host_split.enabled", "layout", "false", "auto"],
        [""],
        ["run", "status", "steps", "final loss", "best loss", "tokens/s", "peak memory"],
        ["a", "finished", "3", "2.0000", "1.0000", "2,000", "1.5 GiB"],
        ["b", "finished", "3", "2.0000", "1.0000", "2,000", "1.5 GiB"],
    ]


def test_a_sweep_with_unfinished_and_refused_jobs(tmp_path, compare):
    write_run(tmp_path / "z0")
    killed = write_run(tmp_path / "z1", "parallel.zero=1", losses=(3.0, None), finished=False)
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    write_run(tmp_path / "z2", "parallel.zero=2", losses=(), finished=False)
    statuses = {"z0": "finished", "z1": "failed", "z2": "waiting", "z9": "refused"}
    jobs = {name: {"status": status} for name, status in statuses.items()}
    (tmp_path / "sweep.json").write_text(json.dumps({"isotrain_sweep": 1, "jobs": jobs}))
    lines = compare(tmp_path, killed, "--html", tmp_path / "page.html")
    assert lines[:3] == [["run", "parallel.zero (layout)"], ["z0", "0"], ["z1", "1"]]
    assert lines[8:11] == [
        ["z1", "failed", "2", "nan", "3.0000", "2,000", "-"],
        ["z2", "stopped", "0", "-", "-", "-", "-"],
        ["z9", "refused", "0", "-", "-", "-", "-"],
    ]
    assert "should agree" in lines[-1][0]
    assert Page(tmp_path / "page.html").tags.count("g") == 2


def test_the_page_is_self_contained_and_text_stays_text(tmp_path, compare):
    report = {
        MARKUP: MARKUP,
        "sent_bytes": 2**20,
        "samples": [{MARKUP: MARKUP}],
        "baseline": {"what": MARKUP, "sent_bytes": 2**22},
    }
    odd = write_run(tmp_path / "<b>\x1b[2J", f"run.sample={MARKUP}", plugins={MARKUP: report})
    line = {"step": 4, f"eval_loss/{MARKUP}": 1.0}
    with (odd / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(line) + "\n")
    lines = compare(odd, write_run(tmp_path / "plain"), "--html", tmp_path / "new" / "page.html")
    assert "<b>\\x1b[2J" in [line[0] for line in lines]

    page = Page(tmp_path / "new" / "page.html")
    assert not {"script", "img", "b", "link", "a"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert sum(MARKUP in text for text in page.texts) == 8
    assert {"1.0 MiB", "4.0 MiB", "-75.0%"} <= set(page.texts)


def test_ten_runs_with_long_names_get_numbers_and_no_empty_row(tmp_path, compare):
    for n in range(1, 11):
        reports = {"mine": {"unmeasured": None, "layers": 2}}
        run = write_run(
            tmp_path / f"a-long-shared-start-{n}", f"train.seed={n == 7:d}", plugins=reports
        )
        line = {"step": 4, "lr": 10.0**-n, "eval_bleu": 1.5 * n}
        with (run / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
    config = run / "config.yaml"  # as an earlier release wrote it
    config.write_text(
        config.read_text().replace("  metrics: []\n", "").replace("  drop_long: false\n", "")
    )
    lines = compare(tmp_path, "--html", tmp_path / "page.html")
    assert lines[0] == ["run", "train.seed (meaning)"]
    assert (lines[-1][0], lines[-1][5]) == ("a-long-shared-start-10", "15")

    texts = [text.strip() for text in Page(tmp_path / "page.html").texts if text.strip()]
    at = texts.index("train.seed")
    assert texts[at : at + 5] == ["train.seed", "(meaning)", "1", "7", "0 in the rest"]
    assert {"Learning rate", "Evaluation bleu", "1e-10"} <= set(texts)
    assert texts.count("layers") == 1 and "unmeasured" not in texts


def test_it_imports_no_torch_and_runs_no_plugin_of_a_run(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("")
    runs = [write_run(tmp_path / "a", f"plugins.mine.file={plugin}"), write_run(tmp_path / "b")]
    plugin.write_text("import torch")
    code = "import sys; from isotrain.cli.main import main; assert main(sys.argv[1:]) == 0; "
    code += "assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "compare", *runs, "--html", tmp_path / "page.html"]
    assert "plugins.mine.enabled" in subprocess.check_output(command, text=True)


def test_mistakes_are_refused_and_overwrite_nothing(tmp_path, capsys):
    run = write_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    assert main(["compare", str(tmp_path / "empty"), str(tmp_path / "absent"), str(run)]) == 2
    assert re.search("empty holds no run.*\n.*absent cannot be read", capsys.readouterr().err)
    before = (run / "config.yaml").read_bytes()
    assert main(["compare", str(run), "--html", str(run / "config.yaml")]) == 2
    assert (run / "config.yaml").read_bytes() == before


@given(st.lists(st.floats(-1e38, 1e38, allow_subnormal=False), min_size=1, max_size=8))
def test_any_curve_stays_inside_its_chart(values):
    drawing = chart("loss", [("run", list(enumerate(values, 1)))])
    path = re.search(r'</title><path d="M([^"]*)"', drawing)[1]
    for place in path.split("L"):
        x, y = map(float, place.split())
        assert 0 < x < 560 and 0 < y < 320


def test_a_long_curve_is_averaged():
    points = thinned([(step, step % 2) for step in range(100_000)])
    assert len(points) == 500
    assert [value for _, value in points] == pytest.approx([0.5] * 500)


def test_thirty_runs_fit_a_terminal_and_sort_by_a_metric(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for n in range(30):
        words = [f"optimizer.lr={n + 1}e-4", f"train.seed={n % 3}", f"train.clip={1 + n % 2}"]
        write_run(tmp_path / ",".join(words * 2), *words, losses=(3.0, (n - 7) ** 2))
    assert main(["compare", str(tmp_path), "--sort", "loss"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) < 50
    assert lines[-30].split()[0] == "1" and "0.0000" in lines[-30] and "0.0008 in 1;" in lines[0]
    assert main(["compare", str(tmp_path), "--sort", "loss", "--reverse", "--json"]) == 0
    worst, *_ = json.loads(capsys.readouterr().out)
    assert (worst["metrics"]["loss"], worst["settings"]["optimizer.lr"]) == (22**2, 30e-4)
    assert main(["compare", str(tmp_path), "--sort", "los"]) == 2


def test_the_page_opens_with_curves_and_draws_a_branch_from_its_parent(tmp_path, compare):
    parent = write_run(tmp_path / "a", losses=(4.0, 3.0, 2.0, 9.0))
    words = (f"run.branch_from={parent}", "run.branch_step=3", "recipe=tiny")
    child = write_run(tmp_path / "b", *words, losses=(4.0, 3.0, 2.0, 1.0))
    (child / "rollouts").mkdir()
    lines = [{"reward": n, "prompt": "p", "completion": f"{n}{MARKUP}"} for n in (1, 3, 2)]
    (child / "rollouts/step-4.jsonl").write_text("\n".join(map(json.dumps, lines)))
    compare(tmp_path, "--html", tmp_path / "page.html")
    html, page = (tmp_path / "page.html").read_text(), Page(tmp_path / "page.html")
    assert html.index("<figure>") < html.index("<table") and "script" not in page.tags
    whole, fork = (path.split("L") for path in re.findall(r'</title><path d="M([^"]*)"', html))
    assert len(whole) == 4 and len(fork) == 2 and fork[0] == whole[2]
    assert [text[0] for text in page.texts if MARKUP in text] == ["3", "1"]


@pytest.mark.slow
def test_runs_tells_each_state_and_the_cause_of_a_failure(tmp_path, capsys):
    def states():
        capsys.readouterr()
        assert main(["runs", str(tmp_path / "runs"), "--json"]) == 0
        return {Path(run["dir"]).name: run for run in json.loads(capsys.readouterr().out)}

    body = "@hookimpl\ndef after_step(run):\n    assert run.step < 2, 'planted'"
    for name, words in [
        ("failed", local_plugin(tmp_path, "a", body)),
        ("stopped", stop_after(tmp_path, 2)),
    ]:
        with pytest.raises(IsotrainError):
            tiny_run(*words, f"run.dir={tmp_path / 'runs' / name}")
    with Launcher(["train", "train.steps=100000", f"run.dir={tmp_path / 'runs/live'}"]) as live:
        live.until((tmp_path / "runs/live/metrics.jsonl").exists)
        assert states()["live"]["state"] == "running"
    while (found := states())["live"]["state"] == "running":
        time.sleep(0.1)
    assert (found["live"]["state"], "was killed" in found["live"]["cause"]) == ("failed", True)
    assert (found["failed"]["state"], "planted" in found["failed"]["cause"]) == ("failed", True)
    assert [found["stopped"][key] for key in ("state", "step", "steps")] == ["stopped", 2, 3]
