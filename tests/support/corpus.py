"""Small tokenizers and chat templates of the common kinds, and data prepared with them."""

import functools
import json
import os
import struct
from itertools import groupby
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from isotrain.config.schema import Config
from isotrain.config.sections.data import DataConfig
from isotrain.config.sections.model import ModelConfig
from isotrain.config.sections.training import TrainConfig
from isotrain.data.prepare import prepare_data
from isotrain.model.tokenizer import CHATML, byte_tokenizer

PROSE = "\n".join(topics.values())[:60_000]

_MISTRAL = """{{ bos_token }}
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set asked = messages | selectattr('role', 'eq', 'user') | list %}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %}
    {%- if tools and m is sameas asked[-1] %}[AVAILABLE_TOOLS] {{ tools | tojson }}{% endif %}
    {{- '[INST] ' + (system + '\n\n' if system and m is sameas asked[-1] else '') }}
    {{- m.content + '[/INST]' }}
  {%- elif m.tool_calls is defined %}
    {{- '[TOOL_CALLS] ' + m.tool_calls | map(attribute='function') | list | tojson + eos_token }}
  {%- elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}
  {%- else %}{{ '[TOOL_RESULTS] ' + m.content + '[/TOOL_RESULTS]' }}
  {%- endif %}
{%- endfor %}"""

_LLAMA3 = """{{ bos_token }}
{%- macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{{- header('system') + 'Date: ' + strftime_now('%d %b %Y') + '<|eot_id|>' }}
{%- for m in messages %}
  {{- header(m.role) }}
  {%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson + '<|eom_id|>' }}
  {%- else %}{{ m.content | trim + '<|eot_id|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

_GEMMA = """{{ bos_token }}
{%- for m in messages %}
  {%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}
  {%- endif %}
  {{- '<start_of_turn>' + m.role | replace('assistant', 'model') + '\n' }}
  {{- m.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# It keeps the reasoning of the replies after the last question only.
_QWEN3 = """
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' %}
    {%- set said = m.content.split('</think>')[-1].lstrip('\n') %}
    {%- set inline = m.content.split('</think>')[0].split('<think>')[-1] %}
    {%- set thought = m.reasoning_content or (inline if '</think>' in m.content else '') %}
    {%- set later = messages[loop.index:] | map(attribute='role') | list %}
    {%- if 'user' not in later and (thought or loop.last) %}
      {{- '<think>\n' + thought.strip('\n') + '\n</think>\n\n' }}
    {%- endif %}
    {{- said }}
    {%- for call in m.tool_calls or [] %}
      {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
  {%- else %}{{ m.content }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

_IM = ["<|im_start|>", "<|im_end|>"]
# family -> tokenizer kind, template, special tokens, other added tokens, end of turn
FAMILIES = {
    "chatml": ("gpt", CHATML, _IM, [], "<|im_end|>"),
    "mistral": ("llama", _MISTRAL, ["[TOOL_CALLS]", "[TOOL_RESULTS]"], [], "</s>"),
    "llama3": (
        "gpt",
        _LLAMA3,
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"],
        [],
        "<|eot_id|>",
    ),
    "gemma": ("llama", _GEMMA, ["<start_of_turn>", "<end_of_turn>"], [], "<end_of_turn>"),
    "qwen3": ("gpt", _QWEN3, _IM, ["<think>", "</think>", "<tool_call>", "</tool_call>"], _IM[1]),
}


@functools.cache
def _trained(kind):
    alphabet = [chr(code) for code in (10, *range(32, 127))]
    if kind == "gpt":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(PROSE.splitlines(keepends=True), trainer)
    if kind == "llama":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return backend.to_str()


def _unigram():
    """As in T5, the special tokens are in the Unigram vocabulary too, and "{" is unknown."""
    sentinels = [f"<extra_id_{number}>" for number in range(20)]
    letters = "▁<>/_.,:?0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", *sentinels)]
    pieces += [(piece, -5.0) for piece in (*letters, "▁the", "▁a", "ing", "▁is")]
    backend = Tokenizer(models.Unigram(pieces, unk_id=2))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=sentinels,
    )


@functools.cache
def tokenizer_of(kind):
    """`bytes`, `gpt` (byte-level, no BOS or pad), `llama` (SentencePiece, BOS), `t5`, a family."""
    if kind in ("bytes", "t5"):
        return byte_tokenizer() if kind == "bytes" else _unigram()
    base, template, special, plain, _ = FAMILIES.get(kind, (kind, None, [], [], None))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(base)),
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=special,
        chat_template=template,
    )
    tokenizer.add_tokens(plain)
    return tokenizer


def prepared(
    train, tokenizer="bytes", *, model=None, shapes=(), seed=0, add_tokens=(), task="auto", **data
):
    """Keywords are keys of `data`; `model` holds the model config's values."""
    if isinstance(tokenizer, str):
        model = {"is_encoder_decoder": tokenizer == "t5"} | (model or {})
        tokenizer = tokenizer_of(tokenizer)
    config = Config(
        model=ModelConfig(add_tokens=list(add_tokens)),
        data=DataConfig(train=train if isinstance(train, list) else str(train), **data),
        train=TrainConfig(seed=seed),
    ).with_task(task)
    values = {"vocab_size": 100 if tokenizer is None else len(tokenizer)} | (model or {})
    return prepare_data(config, tokenizer, SimpleNamespace(**values), shapes)


def save_records(path, records):
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def chat(*contents):
    """Messages from the user and the assistant in turn."""
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


def all_rows(rows, epoch=0):
    """Every row, checked against what the index says of it."""
    found = [rows.row(index, epoch) for index in range(len(rows))]
    assert rows.lengths(np.arange(len(rows))).tolist() == [len(row.input_ids) for row in found]
    return found


def texts(rows, kind="bytes"):
    return [tokenizer_of(kind).decode(row.input_ids) for row in all_rows(rows)]


def trained_spans(row, tokenizer):
    """The text of each run of labelled tokens."""
    runs = groupby(row.labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for trained, labels in runs if trained]


def save_shards(folder, shards, each, word="row"):
    """Numbered texts of many lengths."""
    folder.mkdir(exist_ok=True)
    for shard in range(shards):
        numbers = range(shard * each, (shard + 1) * each)
        records = [{"text": f"{word} {n} " + "x" * (n % 17)} for n in numbers]
        save_records(folder / f"{shard}.jsonl", records)
    return folder


def save_megatron(prefix, documents, kind="<u2"):
    """Each document is a list of sequences."""
    sequences = [np.array(ids, kind) for document in documents for ids in document]
    sizes = np.array(list(map(len, sequences)), "<i4")
    starts = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(kind).itemsize
    borders = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[kind], len(sizes), len(borders))
    tables = b"".join(table.tobytes() for table in (sizes, starts, borders))
    Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\x00\x00" + header + tables)
    Path(f"{prefix}.bin").write_bytes(b"".join(ids.tobytes() for ids in sequences))


def replace_keeping_size_and_time(path, old, new):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
