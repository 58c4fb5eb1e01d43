"""Where each parameter's initial value comes from: the pretrained files, or the seed."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from isotrain.data.added_tokens import tokens_to_add
from isotrain.model.class_rows import class_parameters, stored_rows
from isotrain.model.description import ModelDescription, describe
from isotrain.model.hub import model_file, weight_files
from isotrain.model.parameter_shard import Cut
from isotrain.model.pretrained import PretrainedWeights, open_weights
from isotrain.model.quantised import quantisation_of
from isotrain.model.seeding import seeded_normal, seeded_value
from isotrain.model.skeleton import build_skeleton
from isotrain.model.stored_tensor import StoredTensor
from isotrain.support.errors import UserError

_SOURCE = "initial_name"
_NEW_TOKEN_SPREAD = 0.01  # of the old rows' spread: enough to tell new tokens apart
_COMPUTED = re.compile(r"(inv_freq|position_ids|attn\.bias|attention\.bias|masked_bias)$")


def _weights_are(names: list[str]) -> str:
    """The start of a sentence about these weights."""
    return f"{len(names)} weights, such as {names[0]}, are" if len(names) > 1 else f"{names[0]} is"


def _names_in_layers(model: Any) -> set[str]:
    """The parameters of the model's stacks of layers, but for those that it says may be absent."""
    stacks = (module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))
    inside = {parameter for stack in stacks for parameter in stack.parameters()}
    optional = model._keys_to_ignore_on_load_missing or ()
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter in inside and not any(re.search(pattern, name) for pattern in optional)
    }


def initial_name(parameter: torch.Tensor) -> str | None:
    """A parameter's name before any transform; None for one that a plugin added."""
    return vars(parameter).get(_SOURCE)


class InitialWeights:
    """Initial values by the untransformed model's names. It holds none of them in memory."""

    def __init__(self, description: ModelDescription, seed: int) -> None:
        self._description, self._seed = description, seed
        # Where a finished run is used, its trained values come first.
        self.trained: Callable[[str], torch.Tensor | None] = lambda name: None
        # A finished run checks that the pretrained files are still those that it began with.
        self.check_source: Callable[[], None] = lambda: None

    @cached_property
    def _skeleton(self) -> Any:
        # This is a separate copy, since plugins change the model that trains.
        return build_skeleton(self._description)

    @cached_property
    def _aliases(self) -> dict[str, list[str]]:
        """Each parameter's names, with the main name first. A tied parameter has several."""
        names = defaultdict(list)
        for name, parameter in self._skeleton.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        return {name: group for group in names.values() for name in group}

    @cached_property
    def _stored(self) -> PretrainedWeights:
        options = self._description.options
        if not options.pretrained:
            return PretrainedWeights({}, [])
        self.check_source()
        return open_weights(weight_files(options), self._skeleton, self._quantisation)

    @cached_property
    def _stored_config(self) -> dict[str, Any]:
        path = model_file(self._description.options, "config.json")
        return json.loads(path.read_bytes()) if path else {}

    @cached_property
    def _quantisation(self) -> dict[str, Any] | None:
        return quantisation_of(self._stored_config)

    @cached_property
    def _class_rows(self) -> dict[str, list[int | None]]:
        """Each class's stored row, by parameter, if the stored classifier has other classes."""
        found: dict[str, list[int | None]] = {}
        config = self._description.config
        for name in class_parameters(self._skeleton):
            if (stored := self._find(name)) and stored.shape:
                names = [config.id2label[row] for row in range(config.num_labels)]
                rows = stored_rows(names, self._stored_config, stored.shape[0])
                if rows != list(range(stored.shape[0])):
                    found[name] = rows
        return found

    def adopt(self, model: nn.Module) -> None:
        """Let parameters remember their names, which a transform may change."""
        for name, parameter in model.named_parameters():
            vars(parameter)[_SOURCE] = name

    def load_buffers(self, model: nn.Module) -> None:
        for name, buffer in model.named_buffers():
            if stored := self._stored.tensors.get(name):
                buffer.copy_(stored.read())

    def value_of(self, parameter: torch.Tensor) -> torch.Tensor:
        """The initial value, in fp32 on the CPU, of a parameter of the adopted model."""
        if _SOURCE in vars(parameter):
            return self.value(vars(parameter)[_SOURCE])
        if parameter.is_meta:
            raise UserError("This parameter is not the model's own, and has no initial value.")
        return parameter.detach().float().cpu()

    def value_in(self, model: nn.Module, name: str, parameter: nn.Parameter) -> torch.Tensor:
        """As `value_of`, but also for what a plugin added without values."""
        if not parameter.is_meta:
            return parameter.detach()
        if _SOURCE in vars(parameter):
            return self.value_of(parameter)
        if name in self._aliases and self._skeleton.get_parameter(name).shape == parameter.shape:
            return self.value(name)
        return seeded_value(model, name, self._seed)

    def stored_part(self, parameter: nn.Parameter, cut: Cut | None) -> torch.Tensor | None:
        """A slice of the initial value in the stored dtype, or None if it is not stored as is."""
        name = initial_name(parameter)
        stored = self._find(name) if name and parameter.is_meta else None
        if name is None or stored is None or name in self._class_rows:
            return None
        fits = stored.shape == self._skeleton.get_parameter(name).shape
        return stored.read_part(cut) if fits else None

    def value(self, name: str) -> torch.Tensor:
        name = self._aliases[name][0]
        if (trained := self.trained(name)) is not None:
            return trained
        if (stored := self._find(name)) and name not in self._class_rows:
            return self._with_new_tokens(name, stored.read().float())
        value = seeded_value(self._skeleton, name, self._seed)
        if stored:
            kept = {new: old for new, old in enumerate(self._class_rows[name]) if old is not None}
            value[list(kept)] = stored.read().float()[list(kept.values())]
        return value

    def unstored(self) -> list[str]:
        """The parameters of a pretrained model that its files lack, which start from the seed."""
        names = (name for name, _ in self._skeleton.named_parameters())
        pretrained = self._description.options.pretrained
        return [name for name in names if pretrained and self._find(name) is None]

    def new_token_ids(self) -> tuple[int, ...]:
        """The ids of `model.add_tokens`, and any past the end of the stored embedding."""
        tokenizer, added = self._description.tokenizer, self._description.options.add_tokens
        ids = set(tokenizer.convert_tokens_to_ids(tokens_to_add(added))) if added else set()
        embedding = self._skeleton.get_input_embeddings().weight
        name = next(name for name, p in self._skeleton.named_parameters() if p is embedding)
        stored = self._find(name)
        if stored and stored.shape:
            ids.update(range(stored.shape[0], len(embedding)))
        return tuple(sorted(ids))

    def check(self) -> list[str]:
        """Refuse stored weights that do not fit the config, and note what is not as stored."""
        options, missing = self._description.options, self.unstored()
        if not options.pretrained:
            return []
        for name, parameter in self._skeleton.named_parameters():
            if (stored := self._find(name)) is None or name in self._class_rows:
                continue
            shape = stored.shape
            if shape and shape != parameter.shape and not self._grows(name, shape):
                raise UserError(
                    f"{name} is {list(shape)} in {options.name}, but this config needs "
                    f"{list(parameter.shape)}. Remove the model.config override that resizes it, "
                    "or set model.pretrained=false."
                )
        if missing and len(missing) == len(list(self._skeleton.parameters())):
            raise UserError(f"The weights in {options.name} are not those of its config.json.")
        notes = self._notes_on_unread()
        if stored_as := self._quantisation:
            notes.append(
                f"{options.name} is stored quantised by {stored_as['quant_method']}, and is read "
                "as floats. It stays small only under a plugin that quantises layers."
            )
        if missing:
            notes.append(f"{_weights_are(missing)} not stored, and will start at random.")
        if self._class_rows:
            rows = next(iter(self._class_rows.values()))  # They are the same for weight and bias.
            kept = sum(row is not None for row in rows)
            notes.append(
                f"{kept} of this run's {len(rows)} classes are those of {options.name}, and keep "
                "their rows of its head. Any others start at random."
            )
        if options.untie:
            notes.append(f"{_weights_are(options.untie)} kept apart, though the config says tied.")
        return notes

    def check_complete(self) -> None:
        """Refuse files that lack a part of the model's layers. A head or a pooler may be new."""
        description, options = self._description, self._description.options
        in_layers = _names_in_layers(self._skeleton)
        missing = [name for name in self.unstored() if name in in_layers]
        if missing and options.config:  # An override may ask for new layers.
            as_stored = describe(replace(options, config={}), description.chosen_task)
            in_layers = _names_in_layers(build_skeleton(as_stored))
            missing = [name for name in missing if name in in_layers]
        if missing:
            unused = self._unused()
            found = f" It holds {unused[0]}, which has no place in the model." if unused else ""
            raise UserError(
                f"{_weights_are(missing)} missing from {options.name}.{found} Save or download "
                "the model again, with any adapter merged. To start those weights at random, load "
                "it with from_pretrained and write it with save_pretrained."
            )

    def untied_in_files(self) -> list[str]:
        """Tied parameters with stored values of their own. `from_pretrained` leaves them untied."""
        if not (stored := self._stored.tensors):
            return []
        apart = []
        for name, _ in self._skeleton.named_parameters():
            aliases = [alias for alias in self._aliases[name] if alias in stored]
            for alias in aliases[1:]:
                if not stored[alias].read().equal(stored[aliases[0]].read()):
                    apart.append(alias)
        return apart

    def _unused(self) -> list[str]:
        return [key for key in self._stored.unused if not _COMPUTED.search(key)]

    def _notes_on_unread(self) -> list[str]:
        notes = []
        if unused := self._unused():
            kind = type(self._skeleton).__name__
            notes.append(
                f"{_weights_are(unused)} stored, but no part of {kind}, and will be left out."
            )
        if apart := self.untied_in_files():
            notes.append(f"{_weights_are(apart)} tied in this run, and not read from the files.")
        return notes

    def _find(self, name: str) -> StoredTensor | None:
        """A tied parameter may be stored under any of its names."""
        stored = self._stored.tensors
        return next((stored[alias] for alias in self._aliases[name] if alias in stored), None)

    def _grows(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the stored shape lacks only the rows of new tokens."""
        rows, *rest = self._skeleton.get_parameter(name).shape or (0,)
        vocabulary = self._description.config.get_text_config().vocab_size
        return rows == vocabulary and shape[0] < rows and list(shape[1:]) == rest

    def _with_new_tokens(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """New tokens start near the mean of the old, which barely moves the predictions."""
        if not self._grows(name, tuple(value.shape)):
            return value
        added = self._skeleton.get_parameter(name).shape[0] - len(value)
        noise = seeded_normal((added, *value.shape[1:]), self._seed, name)
        old = value.double()  # so that the sums do not depend on the number of threads
        rows = old.mean(0) + _NEW_TOKEN_SPREAD * old.std(0) * noise
        return torch.cat([value, rows.float()])
