"""The checks of a model that `train`, `plan`, `verify` and `eval` share. They load no weights."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from isotrain.config.schema import Config
from isotrain.data.images.conflicts import image_problems
from isotrain.data.rows import PreparedData
from isotrain.data.settings import settle_seq_len
from isotrain.model.description import ModelDescription
from isotrain.model.frozen import (
    REFERENCE,
    check_tokens,
    describe_frozen,
    errors_about,
    frozen_options,
    messages_about,
)
from isotrain.model.miniature import quietly
from isotrain.model.rotary import switch_length
from isotrain.model.skeleton import DTYPES, build_skeleton
from isotrain.model.weights import InitialWeights
from isotrain.preflight.facts import model_facts
from isotrain.preflight.host import Device
from isotrain.preflight.probes.attention_route import Attention, choose_attention
from isotrain.preflight.probes.head import proven_head
from isotrain.preflight.probes.module_order import check_module_order
from isotrain.preflight.probes.row_isolation import check_rows, keeps_examples_apart, probe_model
from isotrain.preflight.probes.splits import check_split
from isotrain.preflight.repeatability import repeatability_problems
from isotrain.runtime.job import FrozenFacts, ModelFacts
from isotrain.runtime.plugin_manager import Plugins, plugins_with
from isotrain.support.errors import UserError


@dataclass(frozen=True)
class CheckedModel:
    """A model, with what trials on a small copy of it have found."""

    config: Config
    description: ModelDescription
    skeleton: Any
    probe: Any  # None if no small copy can be built
    facts: ModelFacts
    attention: Attention
    frozen: tuple["CheckedModel", ...] = ()  # the task's frozen models
    role: str = ""  # `role` and `head` are set only for a frozen model.
    head: dict[str, float] | None = None

    @property
    def frozen_facts(self) -> FrozenFacts:
        assert self.head
        return FrozenFacts(self.role, self.description.options, self.head, self.attention.route)

    def with_images(self) -> "CheckedModel":
        """Rows with images rule some fast paths out."""
        facts = replace(self.facts, images=True, keeps_examples_apart=False)
        attention = choose_attention(self.probe, self.description, self.config, facts)
        return replace(self, facts=facts, attention=attention)

    def problems(self, plugins: Plugins) -> list[str]:
        """Why the model cannot run with this config and these plugins, whatever the rows are."""
        config, description, task = self.config, self.description, self.description.task
        found = split_problems(self, config) + plugins.model_problems(self.skeleton, config)
        if config.train.micro_tokens and task.encoder_decoder:
            found.append(
                f"train.micro_tokens needs a label for each token, which task={task.name} does not "
                "have. Use train.micro_batch."
            )
        found += repeatability_problems(config, plugins, description.config, self.facts)
        return found + check_module_order(self.probe, description, config, plugins)

    def row_problems(self, data: PreparedData) -> list[str]:
        """Why a row of this data would get another result in a batch than it gets alone."""
        description, name = self.description, self.description.name
        found = image_problems(self.config, bool(data.image_tokens))
        if description.task.aligned:
            found += check_rows(self.probe, name, self.config, data)
        found += self.attention.problems(name, data.segmented)
        for model in self.frozen:
            problems = model._length_problems(data.longest, description) + model.row_problems(data)
            found += messages_about(model.role, model.description.options, problems)
        return found

    def _length_problems(self, longest: int, student: ModelDescription) -> list[str]:
        """The rows were made for the student, and a frozen model may take only shorter ones."""
        try:
            settle_seq_len(
                replace(self.config.data, seq_len=longest), self.description.config, None
            )
        except UserError as error:
            return list(error.messages)
        # Choosing rotary frequencies by length needs batches that mark where padding starts.
        # Batches have that mark only if the student chooses its frequencies by length too.
        if switch_length(student.config):
            return []
        switch = switch_length(self.description.config)
        if not switch or longest <= switch:
            return []
        return [
            f"Past {switch:,} tokens its positions change with a row's length, and the "
            f"student's do not. Set data.seq_len={switch} or less."
        ]


def try_model(
    config: Config, description: ModelDescription, device: Device, planning: bool = False
) -> CheckedModel:
    """With `planning`, nothing is tried on the device, which this machine may not have."""
    skeleton = build_skeleton(description, DTYPES.get(config.train.precision, torch.float32))
    facts = replace(model_facts(config, description, skeleton, device), planning=planning)
    model = _probe_and_check(config, description, skeleton, facts)
    roles = list(description.task.frozen_models)
    if REFERENCE in roles and plugins_with("RESTORES_INITIAL_MODEL", config):
        roles.remove(REFERENCE)
    frozen = tuple(_try_frozen(model, role) for role in roles)
    apart = all(checked.facts.keeps_examples_apart for checked in (model, *frozen))
    return replace(model, facts=replace(model.facts, keeps_examples_apart=apart), frozen=frozen)


def split_problems(model: Any, config: Config) -> list[str]:
    """Why this layout cannot split a `CheckedModel` or a `Workload`, or its frozen models."""
    found = check_split(model.skeleton, model.description, config)
    for frozen in model.frozen:
        found += messages_about(
            frozen.role, frozen.description.options, split_problems(frozen, config)
        )
    return found


def check_frozen_weights(
    model: CheckedModel, new_run: bool = False
) -> tuple[CheckedModel, list[str]]:
    """Download and check a frozen model's weights. Also returns the notes on them."""
    description = model.description
    with errors_about(model.role, description.options):
        weights = InitialWeights(description, 0)
        if untie := weights.untied_in_files():
            description = replace(description, options=replace(description.options, untie=untie))
            weights = InitialWeights(description, 0)
        notes = weights.check()
        if new_run:
            weights.check_complete()
    notes = messages_about(model.role, description.options, notes)
    return replace(model, description=description), notes


@quietly()
def _probe_and_check(
    config: Config, description: ModelDescription, skeleton: Any, facts: ModelFacts
) -> CheckedModel:
    probe = probe_model(description)
    attention = choose_attention(probe, description, config, facts)
    apart = description.task.aligned and keeps_examples_apart(probe) and attention.leak is None
    facts = replace(facts, keeps_examples_apart=apart)
    return CheckedModel(config, description, skeleton, probe, facts, attention)


def _try_frozen(student: CheckedModel, role: str) -> CheckedModel:
    config = student.config
    # A plan may have read no tokenizer, and then cannot compare the two models' tokens.
    compare_tokens = student.description.tokenizer is not None or not student.facts.planning
    pinned = replace(config, model=student.description.options)
    description = describe_frozen(role, frozen_options(pinned, role), compare_tokens)
    if compare_tokens:
        check_tokens(student.description, description, role)
    with errors_about(role, description.options):
        skeleton = build_skeleton(description, DTYPES.get(config.train.precision, torch.float32))
        facts = replace(student.facts, attention=skeleton.config._attn_implementation)
        model = _probe_and_check(config, description, skeleton, facts)
        if isinstance(head := proven_head(model.probe, description.task), str):
            raise UserError(f"Its logits cannot be taken in chunks, since {head}. Use another.")
    return replace(model, role=role, head=asdict(head))
