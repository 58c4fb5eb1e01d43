"""The chat templates that TRL ships, each on a byte tokenizer that knows its control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from isotrain import Task
from isotrain.data.encoder import Encoder
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.findings import Findings
from isotrain.data.settings import DataSettings
from isotrain.model.tokenizer import byte_tokenizer

_TRL = find_spec("trl")
FOLDER = Path(_TRL.origin).parent / "chat_templates" if _TRL else Path("no TRL")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)

_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
    r"|</?(?:assistant|user|system)>|</s>"
)
_PLAIN = re.compile(r"</?(?:think|tool_call|tool_response)>")


def tokenizer_for(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(_SPECIAL.findall(source)))})
    tokenizer.add_tokens(sorted(set(_PLAIN.findall(source))))
    tokenizer.chat_template = source
    return tokenizer


def encoder_for(tokenizer):
    findings = Findings()
    settings = DataSettings(
        Task(), 1 << 16, 1 << 16, len(tokenizer), pack=False, accept_dropped=True
    )
    return Encoder(settings, Vocabulary(tokenizer, [], False), findings, ""), findings
