"""The files in which sentence-transformers keeps pooling, normalisation and prompts."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from isotrain import Config, Run, UserError
from isotrain_plugins.embed import Embed

_MODULES, _MODEL, _TRANSFORMER = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
# Every version of sentence-transformers reads these flags. Newer ones write `pooling_mode`.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_DOCUMENT_NAMES = ("document", "passage", "corpus")
_LONGEST_DEFAULT = 1024


def with_settings_of_base(
    task: Embed, config: Config, model_file: Callable[[str], Path | None]
) -> Config:
    def read(name: str) -> Any:
        try:
            return json.loads(path.read_bytes()) if (path := model_file(name)) else {}
        except ValueError as error:
            raise UserError(f"{name} in {config.model.name} is not valid JSON: {error}") from None

    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read(_MODULES)}
    pooling = read(f"{modules['Pooling']}/config.json") if "Pooling" in modules else {}
    model, transformer = read(_MODEL), read(_TRANSFORMER)
    prompts = (model.get("prompts") or {}) | task.prompts
    default = task.default_prompt or model.get("default_prompt_name")
    if default and default not in prompts:
        raise UserError(f"task.default_prompt={default} is not among task.prompts.")
    fallback = prompts.get(default, "")
    prompts.setdefault("query", fallback)
    if "document" not in task.prompts:
        prompts["document"] = next(filter(None, map(prompts.get, _DOCUMENT_NAMES)), fallback)
    defaults = {
        "normalize": "Normalize" in modules or not modules,
        "pool_prompt": pooling.get("include_prompt", True),
        "lower_case": transformer.get("do_lower_case", False),
    }
    if task.pooling is None:
        defaults["pooling"] = _pooling(modules, pooling, config, read("config.json"))
    unset = {key: value for key, value in defaults.items() if getattr(task, key) is None}
    task = replace(task, prompts=prompts, default_prompt=default, **unset)
    limit = transformer.get("max_seq_length")
    if modules and not limit:  # Newer versions keep it with the tokenizer.
        limit = read("tokenizer_config.json").get("model_max_length")
    seq_len = config.data.seq_len or (limit if limit and limit <= _LONGEST_DEFAULT else None)
    return replace(config, task=task, data=replace(config.data, seq_len=seq_len))


def _pooling(modules: dict[str, str], settings: Any, config: Config, model_config: Any) -> str:
    if not modules:
        return "lasttoken" if _is_decoder(model_config | config.model.config) else "mean"
    modes = settings.get("pooling_mode") or [m for m, flag in _FLAGS.items() if settings.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    others = sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or len(modes) != 1:
        found = f"a {others[0]} module" if others else f"{len(modes)} kinds of pooling"
        raise UserError(
            f"{config.model.name} makes its vectors with {found}, which task=embed cannot train. "
            "Use another model, or set task.pooling to train new vectors on its transformer."
        )
    return str(modes[0])


def _is_decoder(model_config: dict[str, Any]) -> bool:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    kind = model_config.get("model_type")
    is_only_causal = (
        kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    return is_only_causal or bool(model_config.get("is_decoder"))


def write_settings(task: Embed, folder: Path, run: Run) -> None:
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    paths |= {"Normalize": "2_Normalize"} if task.normalize else {}
    pooling = {
        "word_embedding_dimension": run.description.config.get_text_config().hidden_size,
        **{flag: mode == task.pooling for mode, flag in _FLAGS.items()},
        "include_prompt": task.pool_prompt,
    }
    files = {
        _MODULES: [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": pooling,
        _TRANSFORMER: {"max_seq_length": run.config.data.seq_len, "do_lower_case": task.lower_case},
        _MODEL: {
            "prompts": task.prompts,
            "default_prompt_name": task.default_prompt,
            "similarity_fn_name": "cosine",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    if (tokenizer := run.tokenizer) is not None and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # Without one, it encodes no batch.
