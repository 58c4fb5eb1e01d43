"""Show a run's notes and progress on stderr."""

import contextlib
import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

from isotrain.launch.secrets import redact

PLAIN_SECONDS = 10.0  # When stderr is not a terminal, a line is printed this often.
_NOTEBOOK_SECONDS = 0.5  # A notebook's one line is written over this often.


class Display:
    """Between `begin` and `end`, steps show as a bar on a terminal and otherwise as lines."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._bar: Any = None
        self._line_is_open = False
        self._steps = 0
        # Each entry holds a step's seconds and tokens.
        self._recent: deque[tuple[float, float]] = deque(maxlen=20)
        self._last_line = float("-inf")

    def note(self, text: str) -> None:
        if self._quiet:
            return
        with contextlib.suppress(OSError):  # A closed terminal must not cost the run.
            if self._bar:
                self._bar.console.out(redact(text), highlight=False)
            else:
                self._close_line()
                print(redact(text), file=sys.stderr, flush=True)

    def begin(self, done_steps: int, steps: int) -> None:
        self._steps = steps
        self._recent.clear()
        self._last_line = float("-inf")
        if self._quiet or not sys.stderr.isatty():
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._bar = Progress(
            TextColumn("step {task.completed}/{task.total}"),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("starting", total=steps, completed=done_steps)
        self._bar.start()

    def step(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        tokens = metrics.get("input_tokens", metrics.get("tokens", 0))
        self._recent.append((metrics.get("step_seconds", 0.0), tokens))
        now = time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=step, description=self._figures(metrics))
        elif "ipykernel" in sys.modules and not self._quiet:
            if now - self._last_line >= _NOTEBOOK_SECONDS or step == self._steps:
                self._last_line, self._line_is_open = now, True
                line = f"step {step}/{self._steps}  {self._figures(metrics)}"
                print(f"\r{line:<80}", end="", file=sys.stderr, flush=True)
        elif now - self._last_line >= PLAIN_SECONDS or step == self._steps:
            self._last_line = now
            self.note(f"step {step}/{self._steps}  {self._figures(metrics)}")
        evaluated = [key for key in metrics if key.startswith("eval_") and key != "eval_tokens"]
        if evaluated:
            figures = "  ".join(f"{key} {metrics[key]:.4f}" for key in evaluated)
            self.note(f"step {step}/{self._steps}  {figures}")

    def end(self) -> None:
        self._close_line()
        bar, self._bar = self._bar, None
        if bar:
            with contextlib.suppress(OSError):
                bar.stop()

    def _close_line(self) -> None:
        if self._line_is_open:
            self._line_is_open = False
            print(file=sys.stderr, flush=True)

    def _figures(self, metrics: dict[str, Any]) -> str:
        figures = [f"loss {metrics['loss']:.4f}" if "loss" in metrics else "skipped"]
        if "reward" in metrics:
            figures.append(f"reward {metrics['reward']:.4f}")
        if "lr" in metrics:
            figures.append(f"lr {metrics['lr']:.3g}")
        seconds, tokens = map(sum, zip(*self._recent, strict=True))
        if seconds > 0:
            left = (self._steps - metrics["step"]) * seconds / len(self._recent)
            figures.append(f"{tokens / seconds:,.0f} tokens/s")
            figures.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(figures)
