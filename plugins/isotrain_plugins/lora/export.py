"""Writes the adapter as PEFT does, and merges it into the model."""

from pathlib import Path
from typing import Any

import peft
from torch import nn

from isotrain import Run, task_head
from isotrain_plugins.lora import new_tokens
from isotrain_plugins.lora.adapters import (
    ADAPTER,
    adapted_layers,
    peft_config,
    without_bitsandbytes,
)


def save_and_merge(model: Any, folder: Path, run: Run) -> nn.Module:
    trained = adapted_layers(model)
    for name, layer in trained.items():
        model.set_submodule(name, layer.base_layer)
    del model.peft_config

    # Wrapped afresh as a PeftModel, so that PEFT alone decides the names and files.
    config = peft_config(model, run.config.plugins.lora)
    if head := task_head(model):
        config.task_type, config.modules_to_save = "SEQ_CLS", list(head)
    if layers := new_tokens.fold(model, run.new_token_ids):
        config.trainable_token_indices = {name: list(run.new_token_ids) for name in layers}
    with without_bitsandbytes():
        wrapped = peft.get_peft_model(model, config, ADAPTER)
    for name, layer in adapted_layers(model).items():
        layer.lora_A.load_state_dict(trained[name].lora_A.state_dict())
        layer.lora_B.load_state_dict(trained[name].lora_B.state_dict())

    base, stored = run.description.options, wrapped.peft_config[ADAPTER]
    stored.base_model_name_or_path, stored.revision = base.name, base.revision
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty model card
    return wrapped.merge_and_unload()
