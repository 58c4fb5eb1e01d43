"""summary.json: what a run was, how fast it went, and what its plugins measured."""

import json
import platform
import resource
import statistics
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from isotrain.model.attention import backends
from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.job import Job
from isotrain.runtime.run import Run
from isotrain.runtime.runs.metrics_log import plain, read_metrics
from isotrain.support.files import replacing
from isotrain.support.version import __version__

FORMAT_VERSION = 1
_LIBRARIES = ("torch", "transformers", "deepspeed", "hydra-core", "pluggy")


def write_summary(run: Run, job: Job, feed: Feed, save_stalls: list[float]) -> None:
    """Every rank must call this; rank 0 writes."""
    reports = run.plugins.by_plugin("report", run=run)
    peaks = [int(peak) for peak in run.grid.gather(peak_memory(run.device))]
    if run.rank != 0:
        return
    config, records = run.config, read_metrics(run.dir)
    last = records[-1] if records else {}
    evaluated = [r["eval_loss"] for r in records if r.get("eval_loss") is not None]
    summary = {
        "format_version": FORMAT_VERSION,
        "versions": {
            "isotrain": __version__,
            "python": platform.python_version(),
            **{library: version(library) for library in _LIBRARIES},
        },
        "steps": run.step,
        "model_step": run.chosen_step or run.step,
        "loss": last.get("loss"),
        "eval_loss": last.get("eval_loss"),
        "best_eval_loss": min(evaluated, default=None),
        "parameters": job.facts.parameters,
        "precision": config.train.precision,
        "layout": {
            "device": run.device.type,
            "hosts": config.cluster.hosts,
            "devices": config.cluster.devices,
            **config.degrees,
            "sequence": config.parallel.sequence,
            "zero": config.parallel.zero,
            "offload": config.parallel.offload,
            "micro_batch": run.micro_batch,
            "micro_tokens": run.micro_tokens,
            "loss": run.objective.loss_used,
            "attention": run.attention,
            "attention_kernel": backends.active() if run.attention == "varlen" else None,
        },
        "throughput": _throughput(records),
        "peak_memory_bytes": max(peaks),
        "peak_memory_bytes_by_rank": peaks,
        "checkpoint_stall_seconds": statistics.median(save_stalls) if save_stalls else None,
        "data": job.data.counts,
        "identity": job.identity,
        "plugins": {name: reports.get(name, {}) for name in run.plugins.names},
        "stood_down": job.agreement.stood_down,
        **feed.summary(),
        **run.engine.update.summary(last),
    }
    with replacing(run.dir / "summary.json") as path:
        path.write_text(json.dumps(plain(summary), indent=2) + "\n")


def peak_memory(device: torch.device) -> int:
    """Bytes of tensors on a GPU; the resident size of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    if status.is_file():
        # getrusage would report the peak of whatever process this one was started from.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _throughput(records: list[dict[str, Any]]) -> dict[str, float]:
    steady = records[1:] or records  # the first step pays for warming up
    seconds = sum(record["step_seconds"] for record in steady)
    if not seconds:
        return {}
    return {
        "tokens_per_second": sum(record["input_tokens"] for record in steady) / seconds,
        "labelled_tokens_per_second": sum(record["tokens"] for record in steady) / seconds,
        "seconds_per_step": seconds / len(steady),
    }
