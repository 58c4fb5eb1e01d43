"""The task's teacher in a check: a small copy for the run, and a plain one for the plain loop."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from isotrain.config.convert import changed
from isotrain.config.schema import Config
from isotrain.config.text import read_path
from isotrain.model.description import ModelDescription
from isotrain.model.frozen import check_tokens, describe_teacher, of_teacher, teacher_options
from isotrain.model.miniature import miniature
from isotrain.model.seeding import seeded_value
from isotrain.model.skeleton import build_skeleton
from isotrain.preflight.probes.splits import check_split
from isotrain.runtime.job import TeacherFacts
from isotrain.support.errors import UserError
from isotrain.tools.verify.sizes import LARGEST_MODEL, SMALL_MODEL


def check_real_teacher(config: Config, student: ModelDescription) -> None:
    teacher = describe_teacher(teacher_options(config), with_tokenizer=True)
    check_tokens(student, teacher)
    if problems := check_split(build_skeleton(teacher), teacher, config):
        raise UserError(*of_teacher(teacher.options, problems))


def with_smaller_teacher(config: Config, folder: Path, notes: list[str]) -> Config:
    """Save a large teacher's small copy in `folder`, so that its weights are never fetched."""
    teacher = describe_teacher(teacher_options(config), with_tokenizer=True)
    parameters = sum(parameter.numel() for parameter in build_skeleton(teacher).parameters())
    if parameters <= SMALL_MODEL:
        return config
    small = miniature(
        teacher,
        config.parallel.pipeline + 2,  # one more than a small student has
        config.parallel.tensor,
        vocabulary=None,
        short=False,
        most=LARGEST_MODEL,
        values=lambda model, local: seeded_value(model, local.name, config.train.seed + 1),
    )
    if isinstance(small, str):
        raise UserError(f"No small copy of the teacher runs ({small}). Add --full-size.")
    weights = {name: tensor.contiguous() for name, tensor in small.model.state_dict().items()}
    small.model.save_pretrained(folder, state_dict=weights)
    if teacher.tokenizer is not None:
        teacher.tokenizer.save_pretrained(folder)
    left = sum(parameter.numel() for parameter in small.model.parameters())
    notes.append(
        f"teacher: {parameters / 1e6:,.1f}M parameters shrink to {left / 1e6:,.1f}M, with random "
        "weights"
    )
    return changed(config, {"task.teacher": str(folder)})


def plain_teacher(facts: TeacherFacts, rounded_to: torch.dtype, device: torch.device) -> Any:
    """As transformers loads it, in fp32."""
    options = replace(facts.options, attention=None)
    model = describe_teacher(options).auto_class.from_pretrained(
        str(read_path(str(options.name))),
        revision=options.revision,
        dtype=rounded_to,
        trust_remote_code=options.trust_remote_code,
    )
    return model.requires_grad_(False).to(device, torch.float32)
