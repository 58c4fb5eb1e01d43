"""What a plan is made for: a workload, and a layout that runs it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isotrain.config.schema import Config
from isotrain.config.sections.training import AttentionRoute
from isotrain.data.images.conflicts import image_problems
from isotrain.data.images.vision import why_no_images
from isotrain.data.rows import IGNORE, Row
from isotrain.data.settings import settle_seq_len
from isotrain.distributed.splits.size_checks import size_problems
from isotrain.model.description import ModelDescription, describe
from isotrain.model.frozen import describe_frozen
from isotrain.model.skeleton import DTYPES, build_skeleton
from isotrain.model.tokenizer import BYTES
from isotrain.preflight.checks import split_problems, try_model
from isotrain.preflight.facts import active_plugins
from isotrain.preflight.host import GIB, Device, device_bytes, device_type
from isotrain.preflight.probes.head import choose_head
from isotrain.runtime.job import FrozenFacts, Job, ModelFacts
from isotrain.runtime.plugin_manager import Plugins
from isotrain.support.errors import UserError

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
        return self.config.rows_per_rank

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.most_rows / self.rows)

    def evened(self, micro_batch: int) -> "Layout":
        """This layout, with a step's rows spread evenly over micro-batches of at most this size."""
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
    attention: AttentionRoute
    head: dict[str, float] | None
    image_tokens: int = 0  # of an example
    frozen: tuple["Workload", ...] = ()  # the workloads of the task's frozen models
    role: str = ""  # set only in a frozen model's workload

    @classmethod
    def of_config(cls, config: Config, device: Device, image_tokens: int = 0) -> "Workload":
        """Reads the model's config, and nothing else. It refuses what `train` would refuse."""
        if device != device_type() and not config.cluster.memory_gb:
            raise UserError(
                f"A plan for {device} devices needs their memory, which this machine cannot "
                "measure. Give it, such as cluster.memory_gb=80."
            )
        options = config.model
        built_in = options.tokenizer == BYTES or not (options.tokenizer or options.name)
        description = _without_weights(describe(options, config.task, with_tokenizer=built_in))
        if image_tokens and not description.vision:
            raise UserError(f"Remove --image-tokens, since {why_no_images(description.task)}.")
        model = try_model(config, description, device, planning=True)
        model = model.with_images() if image_tokens else model
        problems = image_problems(config, True) if image_tokens else []
        plugins, _ = active_plugins(config, model.facts, problems)
        if problems := problems + model.problems(plugins):
            raise UserError(*problems)
        seq_len, _ = settle_seq_len(config.data, description.config, description.tokenizer)
        workload = cls(
            description,
            model.skeleton,
            model.facts,
            usable_bytes(config, device),
            seq_len * description.task.examples_per_row,
            config.data.pack,
            model.attention.route,
            choose_head(model.probe, description.task, config, plugins)[0],
            image_tokens,
        )
        return workload._with_frozen([frozen.frozen_facts for frozen in model.frozen], config)

    @classmethod
    def of_job(cls, job: Job, description: ModelDescription) -> "Workload":
        description = _without_weights(description)
        workload = cls(
            description,
            build_skeleton(description, DTYPES[job.config.train.precision]),
            replace(job.facts, planning=True),
            usable_bytes(job.config, job.facts.device),
            job.data.longest,
            job.data.segmented,
            job.agreement.attention,
            job.agreement.head,
            job.data.image_tokens,
        )
        return workload._with_frozen(job.frozen_models, job.config)

    def _with_frozen(self, models: Sequence[FrozenFacts], config: Config) -> "Workload":
        frozen = []
        for facts in models:
            description = _without_weights(describe_frozen(facts.role, facts.options))
            skeleton = build_skeleton(description, DTYPES[config.train.precision])
            settled = replace(self, attention=facts.attention, head=facts.head, role=facts.role)
            frozen.append(replace(settled, description=description, skeleton=skeleton))
        return replace(self, frozen=tuple(frozen))

    def divides(self, tensor: int, pipeline: int) -> bool:
        """Whether the sizes allow these degrees, which is quick to tell."""
        models = (self, *self.frozen)
        return not any(size_problems(model.skeleton, tensor, pipeline) for model in models)

    def split_problems(self, config: Config) -> list[str]:
        of_images = image_problems(config, True) if self.image_tokens else []
        return split_problems(self, config) + of_images

    def rows(self, count: int) -> list[Row]:
        """The costliest rows: full length, every token labelled, and one padded among several."""
        vocabulary = self.description.config.get_text_config().vocab_size
        examples = self.description.task.examples_per_row  # Each takes a line of the batch.
        rows, full = [], self.length // examples
        for number in range(count * examples):
            length = full - 1 if number == 1 and full > 2 else full
            ids = np.arange(length) % vocabulary
            row = Row(ids, ids, (1, length - 1) if self.packed else ())
            row = self._with_images(row) if self.image_tokens else row
            rows.append(self.description.task.trial_row(row))
        return rows

    def _with_images(self, row: Row) -> Row:
        """Small images stand for real ones, since a vision tower's cost depends on the tokens."""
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


def usable_bytes(config: Config, device: Device) -> int:
    """On the CPU, `cluster.memory_gb` is the user's own budget for tensors."""
    memory = device_bytes(config, device)
    return memory if device == "cpu" and config.cluster.memory_gb else less_reserve(memory, device)


def less_reserve(memory: int, device: Device) -> int:
    share, fixed = _RESERVED[device]
    return int(memory * (1 - share)) - min(fixed, memory // 4)
