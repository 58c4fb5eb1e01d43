"""Loads a model's tokenizer, with the tokens and the chat template that the config adds."""

import json
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from isotrain.config.sections.model import ModelConfig
from isotrain.config.text import read_path
from isotrain.data.added_tokens import (
    ADDED_BEFORE,
    add_tokens_override,
    all_added_tokens,
    missing_chatml_tokens,
    tokens_to_add,
)
from isotrain.data.files.decoding import read_text
from isotrain.model.hub import first_line, model_file
from isotrain.support.errors import UserError

BYTES = "bytes"
# Tools, calls and results take the form that vLLM's and SGLang's `hermes` parsers read.
CHATML = r"""
{%- set has_system = messages and messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\n' + (messages[0].content + '\n\n' if has_system else '') }}
    {{- 'To call one of these tools, write its name and arguments as JSON in <tool_call> tags.' }}
    {{- '\n<tools>\n' }}
    {%- for tool in tools %}{{ (tool | tojson) + '\n' }}{% endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if tools and has_system else messages) %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- ('\n' if message.content or not loop.first else '') + '<tool_call>\n{"name": ' }}
        {{- (function.name | tojson) + ', "arguments": ' }}
        {{- function.arguments if function.arguments is string else function.arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

_TOKENIZER_FILES = ("tokenizer*.json", "*vocab*.json", "vocab.txt", "tekken.json", "*.model")
_NEED_A_TOKENIZER = ("add_tokens", "chat_template", "pad_token", "eos_token")
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def load_tokenizer(model: ModelConfig) -> Any | None:
    """The run's tokenizer, or None where `model.name` is a folder that holds none."""
    name = model.tokenizer or model.name or BYTES
    if name == BYTES and (model.tokenizer or not model.name):
        tokenizer = byte_tokenizer()
    elif model.tokenizer is None and _is_folder_without_tokenizer(name):
        if given := [key for key in _NEED_A_TOKENIZER if getattr(model, key)]:
            raise UserError(
                f"model.{given[0]} needs a tokenizer, and {name} holds none. "
                "Name one with model.tokenizer=ID_OR_FOLDER, or model.tokenizer=bytes."
            )
        return None
    else:
        tokenizer = _load("model.tokenizer" if model.tokenizer else "model.name", name, model)
    if tokens := tokens_to_add(model.add_tokens):
        tokenizer.add_special_tokens(
            {"extra_special_tokens": tokens}, replace_extra_special_tokens=False
        )
        tokenizer.init_kwargs[ADDED_BEFORE] = all_added_tokens(model.add_tokens, tokenizer)
    for key in ("pad_token", "eos_token"):
        if (token := getattr(model, key)) is None:
            continue
        if token not in tokenizer.get_vocab():
            raise UserError(
                f"model.{key}={token} is not one of the tokenizer's tokens. Add it with "
                f"{add_tokens_override([*model.add_tokens, token])}."
            )
        tokenizer.add_special_tokens({key: token})
    if model.chat_template is not None:
        tokenizer.chat_template = _chat_template(model.chat_template, model, tokenizer)
    elif model.name and not (tokenizer.chat_template or model.tokenizer):
        path = model_file(model, "chat_template.json")  # A processor keeps its template here.
        tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"] if path else None
    return tokenizer


def byte_tokenizer() -> Any:
    """Ids 0 to 255 are the bytes of UTF-8; 256, 257 and 258 are pad, bos and eos."""
    vocabulary = {spelling: byte for byte, spelling in bytes_to_unicode().items()}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|pad|>", "<|bos|>", "<|eos|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|pad|>",
        bos_token="<|bos|>",
        eos_token="<|eos|>",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def _is_folder_without_tokenizer(name: str) -> bool:
    folder = read_path(name)
    return folder.is_dir() and not any(any(folder.glob(files)) for files in _TOKENIZER_FILES)


def _load(key: str, name: str, model: ModelConfig) -> Any:
    path = read_path(name)
    if _is_folder_without_tokenizer(name):
        raise UserError(f"{key}={name} holds no tokenizer files, such as tokenizer.json.")
    if path.is_file():
        raise UserError(f"{key}={name} is a file. Give the folder that holds the tokenizer.")
    if not path.exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise UserError(f"{key}={name}: no such folder.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(path) if path.exists() else name,
            revision=model.revision if name == model.name else None,
            trust_remote_code=model.trust_remote_code,
        )
    except Exception as error:  # Tokenizer classes and the Hub's client raise many types.
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The tokenizer of {key}={name} runs code that ships with it. "
                "If you trust that code, set model.trust_remote_code=true."
            ) from error
        cause = first_line(error).rstrip(".")
        raise UserError(
            f"Cannot load a tokenizer from {key}={name}: {cause}. Check the name, or give "
            "another tokenizer with model.tokenizer=ID_OR_FOLDER."
        ) from error
    # With no files to read, some classes build themselves from their special tokens alone.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise UserError(
            f"{key}={name} has no vocabulary. Give a tokenizer with model.tokenizer=ID_OR_FOLDER."
        )
    return tokenizer


def _chat_template(source: str, model: ModelConfig, tokenizer: Any) -> Any:
    key = f"model.chat_template={source}"
    path = read_path(source)
    if source == "chatml":
        if missing := missing_chatml_tokens(tokenizer):
            raise UserError(
                f"{key} needs tokens that this tokenizer lacks. "
                f"Add them with {add_tokens_override([*model.add_tokens, *missing])}."
            )
        return CHATML
    if "{{" in source or "{%" in source:
        return source
    if path.is_file():
        template = read_text(path)
        if path.suffix == ".json" or ("{{" not in template and "{%" not in template):
            raise UserError(f"{key} is not a Jinja template. Give one, or a model's id or folder.")
        return template
    if path.suffix in _TEMPLATE_SUFFIXES:
        raise UserError(f"{key}: no such file.")
    if template := _load("model.chat_template", source, model).chat_template:
        return template
    raise UserError(f"{key} has no chat template either. Name a chat model, a file, or chatml.")
