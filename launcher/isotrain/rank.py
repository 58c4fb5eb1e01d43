"""Everything that one rank does, from joining the others to the summary."""

import gc
from dataclasses import replace

import torch

from isotrain.distributed.deepspeed.backend import collectives_started, join
from isotrain.distributed.exact.conditions import check_conditions, make_repeatable
from isotrain.model.description import describe
from isotrain.preflight.plan.auto import confirm_fit
from isotrain.preflight.probes.attention_kernel import choose_kernel
from isotrain.runtime.feeds import Interrupted
from isotrain.runtime.job import Job, Link, Outcome, Place
from isotrain.runtime.mesh import Grid
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run
from isotrain.runtime.runs.metrics_log import MetricsLog
from isotrain.runtime.runs.stored_description import complete_description, store_description
from isotrain.training.assembly import assemble
from isotrain.training.checkpoint.input_digests import keep_plugin_files
from isotrain.training.checkpoint.restore import Restorer
from isotrain.training.checkpoint.writer import CheckpointWriter, sees_run_folder
from isotrain.training.checkpointer import Saving
from isotrain.training.loop import Loop
from isotrain.training.stream_feed import streamed_rows
from isotrain.training.summary import write_summary


def run_rank(job: Job, place: Place, link: Link) -> Outcome:
    config, model = job.config, replace(job.config.model, revision=job.revision)
    torch.set_num_threads(place.threads)
    link.phase("connecting to the other ranks")
    device = join(place, job.facts.device, link.store())
    if device.type == "cuda":  # NCCL's calls return at once, so no stack shows who waits for whom
        link.watch(collectives_started)
    run = Run(
        config,
        job.dir,
        describe=lambda: describe(model, config.task),
        plugins=Plugins(config, job.agreement.plugins),
        device=device,
        step=job.done_steps,
        steps=job.agreement.steps,
        grid=Grid.of(config, place.rank).connected(),
        data=job.data,
        attention=job.agreement.attention,
        note=link.note if place.rank == 0 else print,
        phase=link.phase,
    )
    try:
        return _train(run, job, link)
    finally:
        run.hook.close(run=run)
        if run.stream:
            run.stream.helpers.close()


def _train(run: Run, job: Job, link: Link) -> Outcome:
    config, first = run.config, run.rank == 0
    choose_kernel(run, job.data.longest)
    job = confirm_fit(job, run, run.plugins, link)
    link.phase("building the model")
    shared_disk = sees_run_folder(run.dir, run.grid)
    if not all(shared_disk):
        run.note("The hosts share no disk, so checkpoints stream to host 0.")
    restorer, unevaluated = None, None
    if job.agreement.checkpoint:
        restorer = Restorer(run, job.agreement.checkpoint, all(shared_disk))
        run.step, run.chosen_step = restorer.manifest["step"], restorer.manifest["chosen_step"]
        unevaluated = restorer.manifest["unevaluated_metrics"]
        restorer.forget_changed_rows(job.identity)
    if first:
        store = complete_description if restorer else store_description
        store(run.dir, run.description, job.data, config.model.revision)
        keep_plugin_files(run.dir, config)
    if job.data.stream:  # Its helpers are forked while the rank is still small.
        run.stream = streamed_rows(run, job.data, restorer.manifest if restorer else {})
    stored = restorer.manifest.get("exact") if restorer else None
    if config.train.exact:
        make_repeatable(run, stored)
    try:
        engine = assemble(run, job, link, restorer)
    except Interrupted:
        return "stopped"
    if config.train.exact:
        check_conditions(run, stored)
    del restorer
    gc.freeze()  # the collector then skips the model and the engine, whose objects all stay

    logged_steps = run.step - (unevaluated is not None)
    log = MetricsLog(run.dir, logged_steps, config.run.tensorboard) if first else None
    writer = CheckpointWriter(run, shared_disk, log)
    saving = Saving(run, job, engine.state, writer)
    outcome = Loop(run, job, link, engine, saving, log).train(unevaluated)

    link.phase(f"step {run.step}, finishing the checkpoint")
    writer.close()
    if log:
        log.close()
    if outcome == "finished":
        write_summary(run, job, saving.stalls)
    return outcome
