"""Kill a run at random moments, and show that it ends with the weights of an undisturbed run.

    python benchmarks/soak.py [--kills 50] [--seed 0] [--exact] [key=value ...]

Each kill is SIGKILL, to the launcher or to one of its ranks. A killed rank is resumed by
`cluster.restarts`, and a killed launcher by the same command. Exits 1 on any difference.

With --exact, every kill hits the launcher, and the run goes on under another layout. It takes the
200 steps of `exact.py digests`, and ends with the digest that they print.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import exact
from support.hosts import ISOTRAIN, Launcher, survivors

STEPS_PER_KILL = 6
COLD_SHARE = 0.1  # of launchers, which pay for their imports; the others are forked warm
EARLY_SHARE = 0.2  # of kills, which come while a launch is starting
JOB = [
    "recipe=tiny",
    "model.config.attention_dropout=0.1",
    "data.seq_len=32",
    "train.global_batch=7",
    "train.micro_batch=2",
    "eval.every=50",
    "checkpoint.every=3",
    "cluster.devices=2",
    "cluster.threads=1",
    "cluster.restarts=1000",
    "parallel.zero=2",
]


class Soak:
    def __init__(self, command, folder, rng, start_seconds, step_seconds, layouts=()):
        self.layouts = itertools.cycle(layouts or [""])
        self.kills_ranks = not layouts
        self.command, self.folder, self.rng = command, folder, rng
        self.start_seconds, self.step_seconds = start_seconds, step_seconds
        self.counts = collections.Counter()
        self.launcher = self.start()

    def start(self):
        cold = self.rng.random() < COLD_SHARE
        self.counts["cold launches" if cold else "warm launches"] += 1
        command = [*self.command, *next(self.layouts).split()]
        return Launcher(command, cwd=self.folder, command=ISOTRAIN if cold else None)

    def kill_near(self, step):
        run = self.folder / "run"
        if early := self.rng.random() < EARLY_SHARE:
            self.counts["kills while starting"] += 1
            time.sleep(self.rng.uniform(0, self.start_seconds))
        else:
            logged = steps_logged(run)
            self.launcher.until(lambda: step <= steps_logged(run) != logged)
            time.sleep(self.rng.uniform(0, 3 * self.step_seconds))
        if self.launcher.poll() is not None:
            sys.exit(f"The run ended before its kill:\n{self.launcher.stderr}")
        if self.kills_ranks and self.rng.random() < 0.5 and self.kill_a_rank(run):
            self.counts["kills of a rank"] += 1
        else:
            self.kill_the_launcher()
            self.counts["kills of the launcher"] += 1
            self.launcher = self.start()
        # After an early kill, a half-written checkpoint may be that of the kill before.
        self.counts["kills in mid-save"] += not early and any(run.glob(".saving/step-*"))

    def kill_a_rank(self, run):
        logs = [log.read_text() for log in sorted(run.glob("logs/rank-*.log"))]
        pids = [int(log.rpartition("as pid ")[2].partition(".")[0]) for log in logs if log]
        family = psutil.Process(self.launcher.pid).children(recursive=True)
        ranks = [process for process in family if process.pid in pids]
        if not ranks or len(ranks) < len(logs):
            return False
        restarts = self.launcher.stderr.count("Restart ")
        with contextlib.suppress(psutil.NoSuchProcess):
            self.rng.choice(ranks).kill()
        self.launcher.until(lambda: self.launcher.stderr.count("Restart ") > restarts)
        return True

    def kill_the_launcher(self):
        os.kill(self.launcher.pid, signal.SIGKILL)
        self.launcher.wait()
        self.launcher.close()
        if orphans := survivors(self.folder):
            sys.exit(f"Orphans: {orphans}")


def steps_logged(run):
    try:
        return (run / "metrics.jsonl").read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0


def finish(launcher, run):
    """The digest of the weights, and the curve."""
    with launcher:
        ended = launcher.wait(3600)
    if ended.status:
        sys.exit(f"The run ended with status {ended.status}:\n{ended.stderr}")
    files = sorted(run.glob("model/*.safetensors"))
    assert files
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    keys = ("step", "loss", "grad_norm", "lr", "eval_loss", "digest")
    return digest, [[line.get(key) for key in keys] for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--exact", action="store_true")
    options, overrides = parser.parse_known_args()
    rng = random.Random(options.seed)
    last_kill = options.kills * STEPS_PER_KILL
    steps = last_kill + 60  # a late kill must still find the run alive
    command = ["train", *JOB, f"train.steps={steps}", *overrides, "run.dir=run"]
    layouts = []
    if options.exact:
        steps, last_kill = exact.STEPS, exact.STEPS - 40
        command = ["train", *exact.JOB, "checkpoint.every=3", *overrides, "run.dir=run"]
        layouts = [*exact.LAYOUTS[1:], *exact.MORE_LAYOUTS]

    with tempfile.TemporaryDirectory() as calm_folder, tempfile.TemporaryDirectory() as folder:
        calm, folder = Path(calm_folder).resolve(), Path(folder).resolve()
        launcher = Launcher(command, cwd=calm)
        began = time.monotonic()
        launcher.until(lambda: steps_logged(calm / "run"))
        first_step = time.monotonic()
        launcher.until(lambda: steps_logged(calm / "run") >= 30)
        step_seconds = (time.monotonic() - first_step) / 30
        expected = finish(launcher, calm / "run")

        soak = Soak(command, folder, rng, first_step - began, step_seconds, layouts)
        try:
            for number, step in enumerate(sorted(rng.sample(range(last_kill), options.kills)), 1):
                soak.kill_near(step)
                print(
                    f"kill {number}: {steps_logged(folder / 'run')} steps logged", file=sys.stderr
                )
            actual = finish(soak.launcher, folder / "run")
        finally:
            soak.launcher.close()

    print(f"{steps} steps;", ", ".join(f"{n} {what}" for what, n in sorted(soak.counts.items())))
    print(f"weights, undisturbed: {expected[0]}\nweights, killed:      {actual[0]}")
    print("metrics:", "identical" if actual[1] == expected[1] else "DIFFERENT")
    if options.exact:
        print(f"digest: {actual[1][-1][-1]}")
    return int(actual != expected)


if __name__ == "__main__":
    sys.exit(main())
