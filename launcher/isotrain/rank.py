"""Everything that one rank does, from joining the others to the summary."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

from isotrain.distributed.deepspeed.backend import collectives_started, join
from isotrain.model.description import describe
from isotrain.preflight.plan.auto import confirm_fit
from isotrain.preflight.probes.attention_kernel import choose_kernel
from isotrain.runtime.feeds.choice import training_feed
from isotrain.runtime.grid import Grid
from isotrain.runtime.job import Job, Link, Outcome, RankInfo
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run, StopSignalled
from isotrain.runtime.runs.metrics_log import MetricsLog
from isotrain.runtime.runs.stored_description import complete_description, store_description
from isotrain.training.assembly import assemble
from isotrain.training.checkpoint.input_digests import keep_plugin_files
from isotrain.training.checkpoint.restore import Restorer
from isotrain.training.checkpoint.writer import CheckpointWriter, sees_run_folder
from isotrain.training.checkpointer import Checkpointer
from isotrain.training.loop import Loop
from isotrain.training.summary import write_summary


def run_rank(job: Job, info: RankInfo, link: Link, loop: Callable[..., Loop] = Loop) -> Outcome:
    config, model = job.config, replace(job.config.model, revision=job.revision)
    torch.set_num_threads(info.threads)
    link.phase("connecting to the other ranks")
    device = join(info, job.facts.device, link.store())
    if device.type == "cuda":  # NCCL's calls return at once, so no stack shows who waits for whom.
        link.watch(collectives_started)
    run = Run(
        config,
        job.dir,
        describe=lambda: describe(model, config.task),
        plugins=Plugins(config, job.agreement.plugins),
        device=device,
        step=job.done_steps,
        steps=job.agreement.steps,
        grid=Grid.of(config, info.rank).connected(),
        data=job.data,
        attention=job.agreement.attention,
        note=link.note if info.rank == 0 else print,
        phase=link.phase,
        defer_stops=link.begin_training,
        stop_signalled=lambda: link.stop_requested,
        samples_folder=job.samples_folder,
    )
    with ExitStack() as cleanup:
        cleanup.callback(run.hook.close, run=run)
        try:
            return _train(run, job, link, cleanup, loop)
        except StopSignalled:  # The code that raises it has already saved what it could.
            return "stopped"


def _train(
    run: Run, job: Job, link: Link, cleanup: ExitStack, loop: Callable[..., Loop]
) -> Outcome:
    config = run.config
    choose_kernel(run, job.data.longest)
    confirm_fit(job, run)
    run.phase("building the model")
    shared_disk = sees_run_folder(run.dir, run.grid)
    if not all(shared_disk):
        run.note("The hosts share no disk, so checkpoints stream to host 0.")
    restorer, unevaluated = None, None
    if job.agreement.checkpoint:
        restorer = Restorer(run, job.agreement.checkpoint, all(shared_disk))
        run.step, run.chosen_step = restorer.manifest["step"], restorer.manifest["chosen_step"]
        unevaluated = restorer.manifest["unevaluated_metrics"]
        restorer.forget_changed_rows(job.identity)
    if run.rank == 0:
        store = complete_description if restorer else store_description
        store(run.dir, run.description, job.data, config.model.revision)
        keep_plugin_files(run.dir, config)
    # A feed may fork helper processes, which is cheapest before the model is in memory.
    feed = training_feed(run, job.data, restorer.manifest if restorer else {})
    cleanup.callback(feed.close)
    assemble(run, job, feed, restorer)
    del restorer
    gc.freeze()  # The garbage collector then skips the model and the engine, which are never freed.

    logged_steps = run.step - 1 if unevaluated else run.step
    log = MetricsLog(run.dir, logged_steps, config.run.tensorboard) if run.rank == 0 else None
    checkpointer = Checkpointer(run, job, feed, CheckpointWriter(run, shared_disk, log))
    run.defer_stops()
    outcome = loop(run, job, feed, checkpointer, log, link.progress).train(unevaluated)
    run.phase(f"step {run.step}, finishing the checkpoint")
    checkpointer.writer.close()
    if log:
        log.close()
    if outcome == "finished":
        write_summary(run, job, feed, checkpointer.stalls)
    return outcome
