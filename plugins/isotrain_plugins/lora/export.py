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
    # The base model's files lack these modules, and each load would initialise them differently.
    # So the adapter stores them in full.
    unstored = {name.rpartition(".")[0] for name in run.unstored_parameters}
    for name, layer in list(trained.items()):
        if name in unstored:
            trained.pop(name).merge()
        model.set_submodule(name, layer.base_layer)
    peft_names, stacked = experts.expert_adapters(model), experts.detach(model)
    del model.peft_config

    # Wrapped afresh as a PeftModel, so that PEFT alone decides the names and files.
    options = run.config.plugins.lora
    config = peft_config(model, options)
    if task_head(model):
        by_token = type(model).__name__.endswith("ForTokenClassification")
        config.task_type = "TOKEN_CLS" if by_token else "SEQ_CLS"
    elif not run.task.generates:
        config.task_type = None
    if stacked:  # PEFT refuses dropout with `target_parameters`, and an export needs none.
        config.target_parameters, config.lora_dropout = list(stacked), 0.0
        endings = {".".join(name.split(".")[-2:]): adapter for name, adapter in stacked.items()}
        config.rank_pattern = {ending: adapter.rank for ending, adapter in endings.items()}
        # A reader that knows only a single scale for all the modules must get the same result.
        scale = experts.scale_of(config.lora_alpha, config.r, options.rslora)
        for adapter in stacked.values():
            adapter.lora_B.data *= adapter.scale / scale
        config.alpha_pattern = {
            ending: scale / experts.scale_of(1, adapter.rank, options.rslora)
            for ending, adapter in endings.items()
        }
    whole = whole_modules(model, options)
    held = {inner for module in whole.values() for inner in module.modules()}
    for name in sorted(unstored):
        if (module := model.get_submodule(name)) not in held:
            whole[name] = module
    config.target_modules = set(config.target_modules) - unstored
    config.modules_to_save = list(whole) or None
    if layers := new_tokens.fold(model, run.new_token_ids):
        config.trainable_token_indices = {name: list(run.new_token_ids) for name in layers}
    with without_bitsandbytes(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ensure_weight_tying")
        wrapped = peft.get_peft_model(model, config, ADAPTER)
    for name, layer in trained.items():
        for part in ("lora_A", "lora_B", "lora_magnitude_vector"):
            model.get_submodule(f"{name}.{part}").load_state_dict(getattr(layer, part).state_dict())
    for adapter, part in product(stacked.values(), ("lora_A", "lora_B")):
        holder = model.get_submodule(f"{peft_names[adapter]}.{part}.{ADAPTER}")
        holder.load_state_dict({"weight": getattr(adapter, part)})

    base, stored = run.description.options, wrapped.peft_config[ADAPTER]
    stored.base_model_name_or_path, stored.revision = base.name, base.revision
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty model card
    if run.tokenizer is not None and run.config.run.export == "model":
        run.tokenizer.save_pretrained(folder)
    for name, module in whole.items():  # PEFT's copies of them would have lost their ties.
        model.set_submodule(name, module)
    return wrapped.merge_and_unload()
