"""Gives the trained parameters the values of a stored PEFT adapter."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from isotrain import Run, UserError
from isotrain_plugins.lora import new_tokens
from isotrain_plugins.lora.adapters import ADAPTER
from isotrain_plugins.lora.experts import expert_adapters
from isotrain_plugins.lora.stored_adapter import PREFIX, WEIGHTS, read_settings, trained_token_ids

_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # the rows themselves, despite the name


def load_adapter(model: Any, run: Run) -> None:
    folder = Path(run.config.plugins.lora.adapter).expanduser()
    values, token_rows = stored_values(model, folder)
    for parameter, value in values.items():
        filled = nn.Parameter(value.float())
        vars(filled).update(vars(parameter))
        torch.utils.swap_tensors(parameter, filled)  # It stays the same object, and so stays tied.
    for name, rows in token_rows.items():
        ids = trained_token_ids(read_settings(folder))
        if missing := sorted(set(ids) - set(run.new_token_ids)):
            raise UserError(
                f"{folder} trained the token {missing[0]}. List it in model.add_tokens."
            )
        layer, places = model.get_submodule(name), list(map(run.new_token_ids.index, ids))
        change = rows.float() - run.initial_value(layer.weight)[ids]
        getattr(layer, new_tokens.PARAMETER).data[places] = change


def stored_values(model: Any, folder: Path) -> tuple[dict[nn.Parameter, Tensor], dict[str, Tensor]]:
    """Each trained parameter's value, and added tokens' rows by layer. Extra keys are refused."""
    stored = {key.removeprefix(PREFIX): value for key, value in load_file(folder / WEIGHTS).items()}
    of_experts = expert_adapters(model)
    keeps_ties = read_settings(folder).get("ensure_weight_tying")
    values: dict[nn.Parameter, Tensor] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad or name.endswith(new_tokens.PARAMETER):
            continue
        key = name.replace(f"_vector.{ADAPTER}.weight", "_vector").replace(f".{ADAPTER}.", ".")
        owner, _, part = name.rpartition(".")
        if peft_name := of_experts.get(model.get_submodule(owner)):
            key = f"{peft_name}.{part}.weight"
        value = stored.pop(key, None)
        if parameter in values:
            tied = keeps_ties if value is None else value.equal(values[parameter])
            if not tied:
                raise UserError(f"{folder} does not keep {name} tied. Set model.untie=[{name}].")
        elif value is None or value.shape != parameter.shape:
            raise UserError(
                f"{folder} has no {key} of the shape {list(parameter.shape)}, so it does not fit "
                "this model. Check model.name, model.add_tokens and model.untie."
            )
        else:
            values[parameter] = value
    if left := [key for key in stored if not key.endswith(_TOKEN_ROWS)]:
        raise UserError(
            f"{folder} holds {min(left)}, for which this run has no place. Check model.name, or "
            "merge the adapter with PEFT and start from the result."
        )
    return values, {key.removesuffix(_TOKEN_ROWS): rows for key, rows in stored.items()}
