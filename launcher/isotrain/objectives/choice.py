"""Chooses a run's objective, by the loss method that its task has."""

from isotrain.objectives.distillation import FromTeacher
from isotrain.objectives.global_batch import FromGlobalBatch
from isotrain.objectives.objective import Objective
from isotrain.objectives.reference_logprobs import FromScoresAndReference
from isotrain.objectives.scores import FromScores
from isotrain.objectives.task_loss import FromLogits
from isotrain.objectives.token_scores import FromTokens
from isotrain.runtime.run import Run


def objective_for(run: Run) -> Objective:
    if run.task.takes_logits:
        return FromLogits(run)
    if run.task.takes_batch:
        return FromGlobalBatch(run)
    if run.task.takes_tokens:
        return FromTokens(run)
    if run.task.takes_scores:
        return FromScoresAndReference(run) if run.task.needs_reference else FromScores(run)
    return FromTeacher(run) if run.task.has_teacher else Objective(run)
