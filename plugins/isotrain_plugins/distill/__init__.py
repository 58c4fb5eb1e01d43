"""Knowledge distillation (Hinton et al., 2015). Loading it imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from isotrain import Task, option

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain import Config, Policy, Row


@dataclass(frozen=True)
class Distill(Task):
    teacher: str | None = option(None, "Id or folder of a decoder with the student's tokenizer.")
    divergence: Literal["forward", "reverse"] = option(
        "forward", "`forward` is KL(teacher, student), and `reverse` is KL(student, teacher)."
    )
    temperature: float = option(
        1.0, "Divides both models' logits. The KL is multiplied by its square.", above=0
    )
    sft_share: float = option(
        0.0, "The share of the loss that is the labels' cross-entropy.", minimum=0, below=1
    )

    on_policy: bool = option(False, "Train on the student's own replies to the data's prompts.")
    max_completion_length: int = option(512, "The most tokens of such a reply.", minimum=1)

    goals: ClassVar = {"kl": "min", "cross_entropy": "min", "agreement": "max"}

    def check(self, config: Config) -> list[str]:
        if not self.teacher:
            return ["task=distill needs a teacher. Set task.teacher to a model's id or folder."]
        if self.on_policy and self.sft_share:
            return ["task.sft_share would reinforce the samples of task.on_policy. Remove one."]
        return []

    @property
    def has_rollout(self) -> bool:
        return self.on_policy

    def rollout(self, rows: Sequence[Row], policy: Policy) -> list[Row]:
        return [reply.row() for (reply,) in policy.sample(rows, 1, self.max_completion_length)]

    def loss_from_teacher(
        self, logits: Tensor, teacher_logits: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        from torch.nn.functional import cross_entropy, nll_loss

        # Models of one family may pad their output layers to different widths.
        width = min(logits.shape[1], teacher_logits.shape[1])
        student = self._log_probs(logits[:, :width])
        teacher = self._log_probs(teacher_logits[:, :width])
        log_p, log_q = (teacher, student) if self.divergence == "forward" else (student, teacher)
        kl = -(log_p.exp() * (log_q - log_p)).sum()
        if self.temperature == 1 and width == logits.shape[1]:
            label_loss = nll_loss(student, labels, reduction="sum")
        else:
            label_loss = cross_entropy(logits, labels, reduction="sum")
        loss = (1 - self.sft_share) * self.temperature**2 * kl
        # Even with a weight of 0, this term's gradient would take several passes over the logits.
        if self.sft_share:
            loss = loss + self.sft_share * label_loss
        return {
            "loss": loss,
            "kl": kl,
            "cross_entropy": label_loss,
            "agreement": (student.argmax(1) == teacher.argmax(1)).sum(),
        }

    def _log_probs(self, logits: Tensor) -> Tensor:
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(1)
