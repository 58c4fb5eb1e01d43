"""The frozen model that a task learns from, as far as it is known without weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from isotrain.config.schema import Config
from isotrain.config.sections.model import ModelConfig
from isotrain.config.sections.task import Task
from isotrain.model.description import ModelDescription, describe
from isotrain.support.errors import UserError


@dataclass(frozen=True)
class _Teaching(Task):
    keeps_dropout = False

    def settled(self, model_config: Any, starts_with_text: Any) -> Task:
        if getattr(model_config, "is_encoder_decoder", False):
            raise UserError("It is an encoder-decoder. Name a decoder.")
        return self

    def configure_model(self, model_config: Any, pad_id: int) -> None:
        if getattr(text := model_config.get_text_config(), "output_router_logits", False):
            text.output_router_logits = False  # They serve only its own training.


def teacher_options(config: Config) -> ModelConfig:
    if not (name := getattr(config.task, "teacher", None)):
        raise UserError(f"task={config.task.name} needs a teacher. Set task.teacher=ID_OR_FOLDER.")
    model = config.model
    return ModelConfig(name, attention=model.attention, trust_remote_code=model.trust_remote_code)


def describe_teacher(options: ModelConfig, *, with_tokenizer: bool = False) -> ModelDescription:
    with about_teacher(options):
        return describe(options, _Teaching("teacher"), with_tokenizer=with_tokenizer)


def of_teacher(options: ModelConfig, messages: Any) -> list[str]:
    """Reword what a check of any model has said, so that it names the teacher's key."""
    theirs, ours = f"model.name={options.name}", f"task.teacher={options.name}"
    return [one.replace(theirs, ours) if theirs in one else f"{ours}: {one}" for one in messages]


@contextmanager
def about_teacher(options: ModelConfig) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(*of_teacher(options, error.messages)) from error


def check_tokens(student: ModelDescription, teacher: ModelDescription) -> None:
    """The teacher reads the student's ids. Either may pad its output layer past the tokens."""
    own, theirs = (one.config.get_text_config().vocab_size for one in (student, teacher))
    if student.tokenizer is None or teacher.tokenizer is None:
        cause = own != theirs and f"it has {theirs:,} tokens, and the student has {own:,}"
    else:
        ids, others = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
        cause = theirs < min(own, len(ids)) and f"its output layer has only {theirs:,} tokens"
        if differing := {token for token, _ in ids.items() ^ others.items()}:
            cause = f"their tokenizers differ in {len(differing):,}, such as {min(differing)!r}"
    if cause:
        raise UserError(
            f"task.teacher={teacher.name} does not have the student's tokens: {cause}. Use two "
            "models that share a tokenizer, or train on text that the teacher has written."
        )
