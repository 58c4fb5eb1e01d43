"""For the plugins that act on evaluations: a run whose scores are known beforehand."""

from support.faults import local_plugin


def scripted(folder, scores):
    """The overrides that evaluate at every step, and log `score` from this list."""
    body = f"""
        nan = float("nan")

        @hookimpl
        def after_step(metrics, run):
            # Other ranks disagree, and must not be listened to.
            metrics["score"] = {scores}[run.step - 1] if run.rank == 0 else 7.0
    """
    return [*local_plugin(folder, "scripted", body), "eval.every=1", f"train.steps={len(scores)}"]
