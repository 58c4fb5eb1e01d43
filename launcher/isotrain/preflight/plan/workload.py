"""What a plan is made for: a workload, and a layout that runs it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isotrain.config.schema import Config
from isotrain.data.images.cache_stamp import image_problems
from isotrain.data.images.vision import without_sight
from isotrain.data.rows import IGNORE, Row
from isotrain.data.settings import settle_seq_len
from isotrain.distributed.splits.size_checks import size_problems
from isotrain.model.description import ModelDescription, describe
from isotrain.model.frozen import describe_teacher, of_teacher
from isotrain.model.skeleton import DTYPES, build_skeleton
from isotrain.model.tokenizer import BYTES
from isotrain.preflight import host
from isotrain.preflight.facts import model_facts
from isotrain.preflight.frozen_models import try_teacher
from isotrain.preflight.probes.splits import check_split
from isotrain.runtime.job import Agreement, Job, ModelFacts, TeacherFacts
from isotrain.runtime.plugin_manager import Plugins
from isotrain.support.errors import UserError

GIB = 2**30
# Room for what is not a tensor: the CUDA context, NCCL and gaps in the allocator; or on the CPU,
# Python, the libraries and other programs.
_RESERVED = {"cuda": (0.05, GIB), "cpu": (0.15, GIB // 2)}


@dataclass(frozen=True)
class Layout:
    """A config, with the plugins that apply to it and the rows of a micro-batch."""

    config: Config
    plugins: Plugins
    rows: int

    @property
    def most_rows(self) -> int:
        """The most rows that a rank takes in a step."""
        return math.ceil(self.config.train.global_batch / self.config.data_parallel)

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.most_rows / self.rows)

    def evened(self, micro_batch: int) -> "Layout":
        """This layout, with the rows that a full step's micro-batches have under its limit."""
        count = math.ceil(self.most_rows / micro_batch)
        return replace(self, rows=math.ceil(self.most_rows / count))


@dataclass(frozen=True, eq=False)
class Workload:
    """What stays the same from one layout to the next: the model, its rows and the device."""

    description: ModelDescription
    skeleton: Any  # untransformed, in the run's precision; never changed
    facts: ModelFacts
    usable_bytes: int  # of a device's memory, for tensors
    length: int  # of a row
    packed: bool
    agreement: Agreement | None = None  # only a job has one
    teacher: "Workload | None" = None
    as_teacher: TeacherFacts | None = None  # It is set in the teacher's own workload.
    image_tokens: int = 0  # of an example

    @classmethod
    def of_config(cls, config: Config, device: host.Device, image_tokens: int = 0) -> "Workload":
        """Reads the model's config, and nothing else. The precision must be settled."""
        if device != host.device_type() and not config.cluster.memory_gb:
            raise UserError(
                f"A plan for {device} devices needs their memory, which this machine cannot "
                "measure. Give it, such as cluster.memory_gb=80."
            )
        model = config.model
        built_in = model.tokenizer == BYTES or not (model.tokenizer or model.name)
        description = _without_weights(describe(model, config.task, with_tokenizer=built_in))
        skeleton = build_skeleton(description, DTYPES[config.train.precision])
        facts = model_facts(config, description, skeleton, device)
        facts = replace(facts, planning=True, images=bool(image_tokens))
        if image_tokens and not description.vision:
            raise UserError(f"Remove --image-tokens, since {without_sight(description.task)}.")
        seq_len, _ = settle_seq_len(config.data, description.config, description.tokenizer)
        length = seq_len * description.task.examples_per_row
        usable = usable_bytes(config, device)
        workload = cls(description, skeleton, facts, usable, length, config.data.pack)
        workload = replace(workload, image_tokens=image_tokens)
        if not description.task.has_teacher:
            return workload
        return workload._taught_by(try_teacher(config, description, facts).facts, config)

    @classmethod
    def of_job(cls, job: Job, description: ModelDescription) -> "Workload":
        description = _without_weights(description)
        skeleton = build_skeleton(description, DTYPES[job.config.train.precision])
        usable = usable_bytes(job.config, job.facts.device)
        facts = replace(job.facts, planning=True)
        length, packed = job.data.longest, job.data.segmented
        workload = cls(description, skeleton, facts, usable, length, packed, job.agreement)
        workload = replace(workload, image_tokens=job.data.image_tokens)
        return workload._taught_by(job.teacher, job.config) if job.teacher else workload

    def _taught_by(self, facts: TeacherFacts, config: Config) -> "Workload":
        description = _without_weights(describe_teacher(facts.options))
        skeleton = build_skeleton(description, DTYPES[config.train.precision])
        teacher = replace(self, description=description, skeleton=skeleton, as_teacher=facts)
        return replace(self, teacher=teacher)

    def divides(self, tensor: int, pipeline: int) -> bool:
        """Whether the sizes allow these degrees, which is quick to tell."""
        models = filter(None, (self, self.teacher))
        return not any(size_problems(one.skeleton, tensor, pipeline) for one in models)

    def split_problems(self, config: Config) -> list[str]:
        problems = check_split(self.skeleton, self.description, config)
        problems += image_problems(config, True) if self.image_tokens else []
        if teacher := self.teacher:
            problems += of_teacher(teacher.description.options, teacher.split_problems(config))
        return problems

    def rows(self, count: int) -> list[Row]:
        """The costliest rows: full length, every token labelled, and one padded among several."""
        vocabulary = self.description.config.get_text_config().vocab_size
        examples = self.description.task.examples_per_row  # each has a line, as a row would
        rows, full = [], self.length // examples
        for number in range(count * examples):
            length = full - (number == 1 and full > 2)
            ids = np.arange(length) % vocabulary
            row = Row(ids, ids, (1, length - 1) if self.packed else ())
            row = self._with_images(row) if self.image_tokens else row
            rows.append(self.description.task.trial_row(row))
        return rows

    def _with_images(self, row: Row) -> Row:
        """Small images stand for the real ones, since a tower's cost follows its tokens."""
        vision = self.description.vision
        assert vision
        image, ids = vision.blank
        ids = np.append(ids, 0)  # Without a token between them, two images may read as one.
        wanted = math.ceil(self.image_tokens / (ids == vision.token_id).sum())
        count = max(1, min(wanted, len(row.input_ids) // len(ids)))
        text = np.zeros(max(0, len(row.input_ids) - count * len(ids)), np.int64)
        ids = np.concatenate([*[ids] * count, text])
        return Row(ids, np.where(ids == vision.token_id, IGNORE, ids), images=((image,) * count,))


def _without_weights(description: ModelDescription) -> ModelDescription:
    """A description through which nothing can start a download of the weights."""
    return replace(description, options=replace(description.options, pretrained=False))


def usable_bytes(config: Config, device: host.Device) -> int:
    """On the CPU, `cluster.memory_gb` is the user's own budget for tensors."""
    memory = host.device_bytes(config, device)
    return memory if device == "cpu" and config.cluster.memory_gb else less_reserve(memory, device)


def less_reserve(memory: int, device: host.Device) -> int:
    share, fixed = _RESERVED[device]
    return int(memory * (1 - share)) - min(fixed, memory // 4)
