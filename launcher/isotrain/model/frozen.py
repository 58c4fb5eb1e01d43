"""The config and tokenizer of a frozen model that a task uses, such as a teacher.

The model's `role` is the name of the task's option that gives its id or folder.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from isotrain.config.schema import Config
from isotrain.config.sections.model import ModelConfig
from isotrain.config.sections.task import Task
from isotrain.model.description import ModelDescription, describe
from isotrain.model.moe_aux_loss import set_aux_loss
from isotrain.support.errors import UserError

REFERENCE = "reference"  # the role of the run's own model, as it was before training


@dataclass(frozen=True)
class _Inference(Task):
    keeps_dropout = False

    def settled(self, model_config: Any, starts_with_text: Any) -> Task:
        if getattr(model_config, "is_encoder_decoder", False):
            raise UserError("It is an encoder-decoder. Name a decoder.")
        return self

    def configure_model(self, model_config: Any, pad_id: int) -> None:
        set_aux_loss(model_config, False)  # A frozen model needs no balance loss.


def frozen_options(config: Config, role: str) -> ModelConfig:
    if role == REFERENCE:
        return config.model
    if not (name := getattr(config.task, role, None)):
        raise UserError(f"task={config.task.name} needs a {role}. Set task.{role}=ID_OR_FOLDER.")
    model = config.model
    return ModelConfig(name, attention=model.attention, trust_remote_code=model.trust_remote_code)


def describe_frozen(
    role: str, options: ModelConfig, with_tokenizer: bool = False
) -> ModelDescription:
    with errors_about(role, options):
        # The run's own model may get the size of its vocabulary from its tokenizer.
        with_tokenizer = with_tokenizer or role == REFERENCE
        return describe(options, _Inference(role), with_tokenizer=with_tokenizer)


def messages_about(role: str, options: ModelConfig, messages: Iterable[str]) -> list[str]:
    """Reword messages about `model.name`, so that they name the frozen model's key."""
    general, key = f"model.name={options.name}", f"task.{role}={options.name}"
    return [
        text.replace(general, key) if general in text else f"{key}: {text}" for text in messages
    ]


@contextmanager
def errors_about(role: str, options: ModelConfig) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(*messages_about(role, options, error.messages)) from error


def check_tokens(student: ModelDescription, frozen: ModelDescription, role: str) -> None:
    """The frozen model reads the student's token ids. Either output layer may be padded."""
    student_size = student.config.get_text_config().vocab_size
    frozen_size = frozen.config.get_text_config().vocab_size
    cause = None
    if student.tokenizer is None or frozen.tokenizer is None:
        if student_size != frozen_size:
            cause = f"it has {frozen_size:,} tokens, and the student has {student_size:,}"
    else:
        ids, frozen_ids = student.tokenizer.get_vocab(), frozen.tokenizer.get_vocab()
        if differing := {token for token, _ in ids.items() ^ frozen_ids.items()}:
            cause = f"their tokenizers differ in {len(differing):,}, such as {min(differing)!r}"
        elif frozen_size < min(student_size, len(ids)):
            cause = f"its output layer has only {frozen_size:,} tokens"
    if cause:
        raise UserError(
            f"task.{role}={frozen.name} does not have the student's tokens: {cause}. Use two "
            f"models that share a tokenizer, or train on text that the {role} has written."
        )
