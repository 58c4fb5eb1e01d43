"""Keeps an exponential moving average of the trained weights, and exports it in their place."""

from dataclasses import dataclass

from isotrain import hookimpl, option

ORDER = 10  # The averages go in before another plugin merges or renames the parameters.


@dataclass(frozen=True)
class Options:
    decay: float = option(0.99, "The share of the average that a step keeps.", minimum=0, below=1)


@hookimpl
def after_update(run):
    """Each rank averages the elements that it updates, so nothing crosses the network."""
    first_step = "ema" not in run.trained.keys  # The average starts as a copy of the weights.
    share = 1.0 if first_step else 1 - run.config.plugins.ema.decay
    averages = run.trained.shards("ema")
    for name, values in run.trained.shards().items():
        averages[name].lerp_(values, share)


@hookimpl
def estimate(cost, run):
    ranks = run.config.replicas if run.config.parallel.zero else 1
    if not (run.device_type == "cuda" and run.config.parallel.offloads_optimizer):
        for memory in (cost.passes, cost.update):
            memory.optimizer += 4 * cost.trained // ranks


@hookimpl
def export_model(model, run):
    for name in run.trained.shapes:
        model.get_parameter(name).data.copy_(run.trained.whole(name, "ema"))
