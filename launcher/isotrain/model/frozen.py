"""A frozen model that a task names, as far as it is known without weights.

Its role is the name of the task's option that names it.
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


@dataclass(frozen=True)
class _Inference(Task):
    keeps_dropout = False

    def settled(self, model_config: Any, starts_with_text: Any) -> Task:
        if getattr(model_config, "is_encoder_decoder", False):
            raise UserError("It is an encoder-decoder. Name a decoder.")
        return self

    def configure_model(self, model_config: Any, pad_id: int) -> None:
        set_aux_loss(model_config, False)  # That loss serves only its own training.


def frozen_options(config: Config, role: str) -> ModelConfig:
    if not (name := getattr(config.task, role, None)):
        raise UserError(f"task={config.task.name} needs a {role}. Set task.{role}=ID_OR_FOLDER.")
    model = config.model
    return ModelConfig(name, attention=model.attention, trust_remote_code=model.trust_remote_code)


def describe_frozen(
    role: str, options: ModelConfig, with_tokenizer: bool = False
) -> ModelDescription:
    with errors_about(role, options):
        return describe(options, _Inference(role), with_tokenizer=with_tokenizer)


def messages_about(role: str, options: ModelConfig, messages: Iterable[str]) -> list[str]:
    """Reword what a check of any model has said, so that it names this one's key."""
    general, own = f"model.name={options.name}", f"task.{role}={options.name}"
    return [
        text.replace(general, own) if general in text else f"{own}: {text}" for text in messages
    ]


@contextmanager
def errors_about(role: str, options: ModelConfig) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(*messages_about(role, options, error.messages)) from error


def check_tokens(student: ModelDescription, frozen: ModelDescription, role: str) -> None:
    """It reads the student's ids. Either may pad its output layer past the tokens."""
    own, theirs = (model.config.get_text_config().vocab_size for model in (student, frozen))
    cause = None
    if student.tokenizer is None or frozen.tokenizer is None:
        if own != theirs:
            cause = f"it has {theirs:,} tokens, and the student has {own:,}"
    else:
        ids, others = student.tokenizer.get_vocab(), frozen.tokenizer.get_vocab()
        if differing := {token for token, _ in ids.items() ^ others.items()}:
            cause = f"their tokenizers differ in {len(differing):,}, such as {min(differing)!r}"
        elif theirs < min(own, len(ids)):
            cause = f"its output layer has only {theirs:,} tokens"
    if cause:
        raise UserError(
            f"task.{role}={frozen.name} does not have the student's tokens: {cause}. Use two "
            f"models that share a tokenizer, or train on text that the {role} has written."
        )
