"""Writes the adapter as PEFT does, and merges it into the model."""

import warnings
from itertools import product
from pathlib import Path
from typing import Any

import peft
from torch import nn

from isotrain import Run, task_head
from isotrain_plugins.lora import experts, new_tokens
from isotrain_plugins.lora.adapters import (
    ADAPTER,
    adapted_layers,
    peft_config,
    whole_modules,
    without_bitsandbytes,
)


def save_and_merge(model: Any, folder: Path, run: Run) -> nn.Module:
    trained = adapted_layers(model)
    # Another load of the base would draw other values for these, so the adapter holds them whole.
    random = {name.rpartition(".")[0] for name in run.unstored_parameters}
    for name, layer in list(trained.items()):
        if name in random:
            trained.pop(name).merge()
        model.set_submodule(name, layer.base_layer)
    peft_names, stacked = experts.expert_adapters(model), experts.detach(model)
    del model.peft_config

    # Wrapped afresh as a PeftModel, so that PEFT alone decides the names and files.
    config = peft_config(model, options := run.config.plugins.lora)
    config.task_type = "SEQ_CLS" if task_head(model) else config.task_type
    if stacked:  # PEFT takes no dropout beside these, and a finished adapter needs none.
        config.target_parameters, config.lora_dropout = list(stacked), 0.0
        endings = {".".join(name.split(".")[-2:]): one for name, one in stacked.items()}
        config.rank_pattern = {ending: one.rank for ending, one in endings.items()}
        # A reader that knows only one scale for all the modules must get the same result.
        scale = experts.scale_of(config.lora_alpha, config.r, options.rslora)
        for one in stacked.values():
            one.lora_B.data *= one.scale / scale
        config.alpha_pattern = {
            ending: scale / experts.scale_of(1, one.rank, options.rslora)
            for ending, one in endings.items()
        }
    whole = whole_modules(model, options)
    held = {inner for module in whole.values() for inner in module.modules()}
    whole |= {
        name: one for name in sorted(random) if (one := model.get_submodule(name)) not in held
    }
    config.target_modules = set(config.target_modules) - random
    config.modules_to_save = list(whole) or None
    if layers := new_tokens.fold(model, run.new_token_ids):
        config.trainable_token_indices = {name: list(run.new_token_ids) for name in layers}
    with without_bitsandbytes(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ensure_weight_tying")
        wrapped = peft.get_peft_model(model, config, ADAPTER)
    for name, layer in trained.items():
        for part in ("lora_A", "lora_B", "lora_magnitude_vector"):
            model.get_submodule(f"{name}.{part}").load_state_dict(getattr(layer, part).state_dict())
    for one, part in product(stacked.values(), ("lora_A", "lora_B")):
        holder = model.get_submodule(f"{peft_names[one]}.{part}.{ADAPTER}")
        holder.load_state_dict({"weight": getattr(one, part)})

    base, stored = run.description.options, wrapped.peft_config[ADAPTER]
    stored.base_model_name_or_path, stored.revision = base.name, base.revision
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty model card
    if run.tokenizer is not None and run.config.run.export == "model":
        run.tokenizer.save_pretrained(folder)
    for name, module in whole.items():  # PEFT's copies of them would have lost their ties.
        model.set_submodule(name, module)
    return wrapped.merge_and_unload()
