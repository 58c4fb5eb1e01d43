"""A model's config and tokenizer: all that is known of it without weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PretrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from isotrain.config.convert import flattened
from isotrain.config.schema import Config
from isotrain.config.sections.model import ModelConfig
from isotrain.config.sections.task import Task
from isotrain.config.suggest import did_you_mean
from isotrain.config.text import read_path
from isotrain.data.images.vision import Vision
from isotrain.data.prepare import prepare_data
from isotrain.data.rows import PreparedData
from isotrain.data.settings import settle_pad_id, text_config
from isotrain.model.config_overrides import SPECIAL_IDS, is_random, overridden
from isotrain.model.hub import first_line, pinned
from isotrain.model.moe_aux_loss import asks_for_aux_loss
from isotrain.model.quantised import drop_quantisation
from isotrain.model.tokenizer import load_tokenizer
from isotrain.support.errors import UserError


@dataclass(frozen=True)
class ModelDescription:
    options: ModelConfig
    config: Any  # a PretrainedConfig, with the overrides applied
    tokenizer: Any  # None for a folder that has none
    chosen_task: Task | None = None  # None stands for `auto`
    stored: Path | None = None  # a run's copy of the model's small files

    @cached_property
    def task(self) -> Task:
        """Resolves `auto` without the data, since the data never changes which model is built."""
        return (self.chosen_task or Config().task).settled(self.config, lambda: False)

    @property
    def name(self) -> str:
        """What messages call the model."""
        return str(self.options.name or self.config.model_type)

    @property
    def auto_class(self) -> Any:
        return self.task.model_class() or _causal_class(self.config, self.options)

    def prepare_data(
        self, config: Config, shapes: Any, commits: dict[str, str] | None = None
    ) -> PreparedData:
        """The config's rows for this model."""
        return prepare_data(config, self.tokenizer, self.config, shapes, self.vision, commits)

    @cached_property
    def vision(self) -> Vision | None:
        """None unless both the model and the task read images."""
        config, options = self.config, self.options
        if not (options.name and self.task.takes_images):
            return None
        multimodal = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
        if not (multimodal and hasattr(config, "image_token_id")):
            return None
        # The model may be built from remote code, or by a class without the vision tower.
        model_class = self.auto_class._model_mapping.get(type(config), None)
        if getattr(model_class, "__name__", "") != multimodal:
            return None
        return Vision(str(self.stored or options.name), options, config)


def describe(
    options: ModelConfig, task: Task | None = None, *, with_tokenizer: bool = True
) -> ModelDescription:
    """Without the tokenizer, the vocabulary is that of the model's config."""
    options = pinned(options)
    config = _stored_config(options) if options.name else _new_config(options)
    drop_quantisation(config, str(options.name))
    _refuse_untrainable(ModelDescription(options, config, None, task))
    if task and not task.keeps_dropout:
        _turn_off_dropout(config.get_text_config(), options, heads=not task.generates)
    tokenizer = load_tokenizer(options) if with_tokenizer else None
    if tokenizer is not None:
        _fit_to_tokenizer(config, tokenizer, options)
    if task:
        pad_id = settle_pad_id(config, tokenizer, text_config(config).vocab_size)
        task.configure_model(config, pad_id)
    return ModelDescription(options, config, tokenizer, task)


def _turn_off_dropout(config: Any, options: ModelConfig, heads: bool) -> None:
    given = {key.rpartition(".")[2] for key in flattened(options.config)}
    for key, value in config.to_dict().items():
        if is_random(key, value, heads) and key not in given:
            setattr(config, key, 0.0)


def _new_config(options: ModelConfig) -> Any:
    overrides = dict(options.config)
    model_type = overrides.pop("model_type", None)
    if model_type is None:
        raise UserError(
            "There is no model. Set model.name to a Hugging Face id or a folder, or set "
            "model.config.model_type (such as llama) to start from scratch."
        )
    if options.pretrained:
        raise UserError(
            "Without model.name there are no weights to load. Set model.name, or "
            "model.pretrained=false to start from scratch."
        )
    if model_type not in CONFIG_MAPPING:
        raise UserError(
            f"model.config.model_type={model_type} is not a model that transformers knows."
            + did_you_mean(model_type, CONFIG_MAPPING.keys())
        )
    return overridden(CONFIG_MAPPING[model_type](), {}, overrides)


def _stored_config(options: ModelConfig) -> Any:
    name = str(read_path(str(options.name)))
    looks_local = Path(name).exists() or str(options.name)[0] in "./~" or name.count("/") > 1
    if looks_local and not (Path(name) / "config.json").is_file():
        inner = Path(name) / "model"
        raise UserError(
            f"model.name={options.name} is not a folder with a config.json. "
            + (f"Use {inner}." if inner.is_dir() else "Give a model's folder or its Hub id.")
        )
    try:
        stored, _ = PretrainedConfig.get_config_dict(name, revision=options.revision)
        config = AutoConfig.from_pretrained(
            name, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{options.name} brings its own code. Read it, then set "
                "model.trust_remote_code=true."
            ) from error
        raise UserError(
            f"model.name={options.name} could not be loaded: {first_line(error)}\n"
            "Check the spelling and the network; a gated model needs `hf auth login`."
        ) from error
    overrides = dict(options.config)
    if overrides.pop("model_type", config.model_type) != config.model_type:
        raise UserError(
            f"model.config.model_type={options.config['model_type']} contradicts "
            f"model.name={options.name}, which is a {config.model_type}. Remove one of them."
        )
    if overrides:
        config = overridden(config, stored, overrides)
        config.name_or_path = name
    return config


def _refuse_untrainable(description: ModelDescription) -> None:
    config, task, name = description.config, description.task, description.name
    if asks_for_aux_loss(config) and (task.takes_scores or task.takes_tokens or task.frozen_models):
        raise UserError(
            f"task={task.name} does not add the experts' balance loss, which {name} asks for. "
            "Set model.config.output_router_logits=false."
        )
    if type(config) in description.auto_class._model_mapping or hasattr(config, "auto_map"):
        return
    if not task.generates:
        raise UserError(
            f"task={task.name} needs an {description.auto_class.__name__}, and transformers has "
            f"none for {name}, a {config.model_type} model. Use another model."
        )
    if task.encoder_decoder:
        cause = "whose encoder does not read text"
    else:
        cause = "for which transformers has no class that continues a text"
    raise UserError(
        f"{name} is a {config.model_type} model, {cause}. Use a decoder, with or without a vision "
        "tower, or an encoder-decoder for text."
    )


def _causal_class(config: Any, options: ModelConfig) -> Any:
    """The multimodal class where the model's files hold towers, so that no tower is lost."""
    multimodal = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    remote_code = options.trust_remote_code and hasattr(config, "auto_map")
    classes = options.config.get("architectures", config.architectures)
    no_tower = classes == [text_only] or (text_only is not None and options.name is None)
    if multimodal is None or remote_code or no_tower:
        return AutoModelForCausalLM
    return AutoModelForMultimodalLM


def _fit_to_tokenizer(config: Any, tokenizer: Any, options: ModelConfig) -> None:
    text = config.get_text_config()
    given = options.config.get("vocab_size")
    if given is not None:
        # Rows of token ids need no tokenizer; the data check refuses ids that do not fit.
        if options.add_tokens and given < len(tokenizer):
            raise UserError(
                f"model.config.vocab_size={given} has no room for model.add_tokens. "
                f"Remove it, or use at least {len(tokenizer)}."
            )
    elif options.name is None or (options.tokenizer and not options.pretrained):
        text.vocab_size = len(tokenizer)
    elif options.add_tokens or options.tokenizer or options.chat_template:
        text.vocab_size = max(text.vocab_size, len(tokenizer))
    if options.eos_token:  # The config's pad_token_id stays, since it freezes an embedding's row.
        text.eos_token_id = tokenizer.eos_token_id
    if options.name is None or options.tokenizer:
        for key in SPECIAL_IDS:
            token = getattr(tokenizer, key)
            if key not in options.config:
                setattr(text, key, token if token is not None and token < text.vocab_size else None)
        if config.is_encoder_decoder and "decoder_start_token_id" not in options.config:
            config.decoder_start_token_id = text.pad_token_id or 0
