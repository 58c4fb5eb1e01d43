"""A stored run as a Python object. Its model is loaded only when it is asked for."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from isotrain.compose.stored import EVAL_KEYS, MODEL_KEYS, config_for_use, run_folder
from isotrain.config.text import read_path
from isotrain.runtime.runs import trust as trusted_code
from isotrain.runtime.runs.folder import CONFIG, is_complete, read_summary
from isotrain.runtime.runs.metrics_log import read_metrics
from isotrain.support.errors import UserError
from isotrain.tools.scripting.inputs import Inputs
from isotrain.tools.scripting.tables import write_table


@dataclass(frozen=True)
class RunResult:
    """It also unpacks as `folder, summary`."""

    dir: Path
    summary: dict[str, Any] = field(repr=False)  # empty unless the run is finished
    trust: bool = field(default=False, repr=False)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.dir, self.summary))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return read_metrics(self.dir)

    def generate(
        self,
        prompts: Any,
        max_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> Any:
        """A list with an answer to each prompt, or for a single text, its answer.

        A prompt is a text, a list of messages or a record, as in `isotrain generate --file`.
        """
        from isotrain.model.generation import Decoding
        from isotrain.runtime.decoding import generate

        if isinstance(prompts, str):
            options: Any = {"temperature": temperature, "top_p": top_p, "seed": seed}
            return self.generate([prompts], max_tokens, **options)[0]
        if max_tokens < 1 or temperature < 0 or not 0 < top_p <= 1:
            raise UserError(
                "Give max_tokens above 0, a temperature of 0 or more, and a top_p to 1."
            )
        if not len(prompts):
            return []
        encoded, decoding = self._encoded(prompts), Decoding(max_tokens, temperature, top_p)
        answers = generate(self._run, encoded, decoding, range(seed, seed + len(encoded)))
        return [answer.text for answer in answers]

    def evaluate(
        self, data: Any = None, overrides: Sequence[str] = (), *, step: int | None = None
    ) -> dict[str, Any]:
        """What `isotrain eval` prints. `data` is as `eval_data` in `train`."""
        from isotrain.tools.inference.held_out_loss import evaluate

        with tempfile.TemporaryDirectory() as scratch, self._using_model():
            inputs = Inputs(Path(scratch))
            inputs.add_data(None, data)
            words = [*overrides, *inputs.overrides(inputs.folder)]
            config = config_for_use(self.dir, words, EVAL_KEYS)
            if not config.data.eval:
                raise UserError(f"{self.dir} has no evaluation data. Give some to evaluate().")
            return evaluate(self.dir, config, step)

    def export(
        self, folder: str | os.PathLike[str], *, adapter: bool = False, step: int | None = None
    ) -> Path:
        """Write the model to a new or empty folder, as `isotrain export` does."""
        from isotrain.tools.export import what_to_export
        from isotrain.training.export.model_folder import export_model

        target = read_path(os.fspath(folder))
        with self._using_model():
            config, checkpoint = what_to_export(self.dir, (), step, adapter, precision=None)
            export_model(self.dir, config, checkpoint, target.resolve(), must_be_empty=True)
        return target

    @cached_property
    def _run(self) -> Any:
        from isotrain.runtime.runs.stored_description import stored_description
        from isotrain.tools.inference.loading import open_model, settled_for_use

        with self._using_model():
            config = settled_for_use(self.dir, config_for_use(self.dir, (), MODEL_KEYS))
            return open_model(self.dir, config, None, stored_description(self.dir, config))

    def _encoded(self, prompts: Any) -> list[Any]:
        from isotrain.model.prompts import encode_prompt
        from isotrain.tools.inference.prompt_file import read_questions

        config, description = self._run.config, self._run.description

        def encode(text: str) -> Any:
            return encode_prompt(text, None, False, description, config)

        if isinstance(prompts, list | tuple) and all(isinstance(p, str) for p in prompts):
            return list(map(encode, prompts))
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "prompts")
            file = file.rename(file.with_suffix(write_table(prompts, file, "prompts")))
            return [q.prompt for q in read_questions(str(file), config, description, encode, None)]

    @contextlib.contextmanager
    def _using_model(self) -> Iterator[None]:
        """Building a model seeds torch, which must not change the caller's random numbers."""
        import torch

        trusted_code.check(self.dir / CONFIG, self.trust, "open it with trust=True")
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield


def open_run(path: str | os.PathLike[str], *, trust: bool = False) -> RunResult:
    """Open a run's folder, finished or not. `trust` is the commands' `--trust`."""
    folder = run_folder(os.fspath(path))
    return RunResult(folder, read_summary(folder) if is_complete(folder) else {}, trust)
