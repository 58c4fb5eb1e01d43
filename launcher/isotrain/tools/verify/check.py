"""The whole check: scale the config down, try it, and on a mismatch find what is at fault."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from isotrain.config.convert import changed
from isotrain.config.schema import Config
from isotrain.config.suggest import one_of
from isotrain.launch import workers
from isotrain.launch.signals import Interrupted, StopSignals
from isotrain.runtime.job import Job
from isotrain.support.errors import UserError
from isotrain.support.machine import environment_variable
from isotrain.tools.verify import no_dropout, worker_calls
from isotrain.tools.verify.blame import Blame, Suspect, find_culprits, suspects_in, without
from isotrain.tools.verify.request import Request, Scaled
from isotrain.tools.verify.sizes import Ranks
from isotrain.tools.verify.trial import TrialRunner
from isotrain.tools.verify.variants import enabled_plugins

Say = Callable[[str], None]
ONE_SEED_ONLY = (
    "With another train.seed the sides agree, though. Rounding may have tipped a value over a "
    "threshold, such as a ReLU's or a router's, and then nothing is at fault. Try more seeds."
)


@contextlib.contextmanager
def open_runner() -> Iterator[TrialRunner]:
    """A stop signal ends the block as Ctrl-C would, and the scratch folder goes in any case."""
    workers.warm_up()
    try:
        with StopSignals() as signals, tempfile.TemporaryDirectory(prefix="isotrain-") as scratch:
            yield TrialRunner(Path(scratch), signals)
    except Interrupted:
        raise KeyboardInterrupt from None


def check(config: Config, request: Request, runner: TrialRunner, say: Say, progress: Say) -> bool:
    """Whether the run matches the plain loop. Raises a UserError where `train` would.

    `say` prints the report, and `progress` each trial of the search for a fault.
    """
    with runner.signals.interruptible():
        scaled = workers.call(worker_calls.scale, config, request, runner.scratch)
    small = scaled.config

    def retry(config: Config) -> list[str]:
        """The problems of another trial. It resumes only if the mismatch came after a resume."""
        return runner.trial(config, scaled.row_tokens, resume=bool(trial.resumed_at)).problems

    def agrees_without(suspects: list[Suspect]) -> bool | None:
        names = one_of([suspect.name for suspect in suspects], "and")
        # Plugins that stood down stay off. If the run is refused, try again with the active
        # plugins on "auto", so that they may stand down too.
        stood_down = dict.fromkeys(enabled_plugins(small).keys() - set(trial.plugins), False)
        for switches in (stood_down, dict.fromkeys(trial.plugins, "auto") | stood_down):
            base = changed(small, {f"plugins.{n}.enabled": on for n, on in switches.items()})
            with contextlib.suppress(UserError):
                problems = retry(without(base, suspects))
                progress(f"Without {names}: {'still wrong' if problems else 'the sides agree'}.")
                return not problems
        progress(f"Without {names}: refused.")
        return None

    with (
        environment_variable("CUDA_VISIBLE_DEVICES", "")
        if scaled.hide_gpus
        else contextlib.nullcontext()
    ):
        trial = runner.trial(small, scaled.row_tokens, lambda job: say(_heading(job, scaled)))
        if trial.comparison:
            say(f"\n{trial.comparison.table()}")
        if not trial.problems:
            assert trial.comparison
            count, tolerances = len(trial.comparison.plain), trial.comparison.tolerances.name
            also = f"a resume from step {trial.resumed_at} and " if trial.resumed_at else ""
            say(
                f"\nMatch: {count} steps follow the plain loop, at the {tolerances} tolerances.\n"
                f"The check covers {also}the export."
            )
            return True
        say("\nMismatch. " + "\n".join(trial.problems))
        blame = find_culprits(suspects_in(small, trial.plugins), agrees_without)
        say(_describe_blame(blame))
        reseeded = changed(small, {"train.seed": small.train.seed ^ 1})
        with contextlib.suppress(UserError):  # the other seed's rows may have nothing to train on
            if trial.comparison and not retry(reseeded):
                say(ONE_SEED_ONLY)
    return False


def _heading(job: Job, scaled: Scaled) -> str:
    config, parallel = job.config, job.config.parallel
    ranks = Ranks(config.cluster.hosts, **config.degrees)
    plugins = [name for name in job.agreement.plugins if name != no_dropout.NAME]
    lines = [
        f"Checking {job.agreement.steps} steps of up to {config.train.global_batch} rows in "
        f"{config.train.precision} on the {'GPU' if job.facts.device == 'cuda' else 'CPU'}: "
        f"{ranks}, ZeRO-{parallel.zero}.",
        f"Plugins, in order: {', '.join(plugins) or 'none'}.",
        "For this check:",
        *(f"  {note.rstrip('.')}." for note in (*scaled.notes, *job.notes)),
    ]
    return "\n".join(lines)


def _describe_blame(blame: Blame) -> str:
    if blame.culprits:
        culprits = one_of([suspect.name for suspect in blame.culprits], "and")
        them = "them" if len(blame.culprits) > 1 else "it"
        text = f"At fault: {culprits}. Without {them} the run follows the plain loop."
    else:
        text = "Turning plugins and settings off does not help. Look at the model and the data."
    plugins = [suspect.name for suspect in blame.needed if suspect.name.startswith("plugin ")]
    if plugins and not any(suspect.name.startswith("plugin ") for suspect in blame.culprits):
        text += f"\nThe run cannot go without {one_of(plugins, 'and')}, so the cause may lie there."
    return text
