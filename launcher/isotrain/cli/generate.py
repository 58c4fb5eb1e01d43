"""Continue a prompt with a run, or any model."""

import argparse
import json
import math
import sys
from typing import Any

from isotrain.cli.flags import command_parser, parse_flags
from isotrain.compose.stored import MODEL_KEYS, open_target
from isotrain.runtime.runs import trust
from isotrain.support.errors import UserError

_EXAMPLES = """examples:
  isotrain generate runs/chat --prompt "Name three rivers."
  isotrain generate runs/plays --prompt "ROMEO:" --temperature 0.8 --max-tokens 200
  isotrain generate runs/translate --file test.jsonl --beams 4 > answers.jsonl
"""
_FILE_KEYS = ("data.columns", "data.format", "data.encoding")
_BATCHES_AT_ONCE = 32  # Their prompts are sorted by length, and then printed in the file's order.
_CUT_SHORT = {
    "max_tokens": "Stopped after {} tokens. --max-tokens allows more.",
    "positions": "Stopped after {} tokens, at the model's last position.",
}


def main(arguments: list[str]) -> int:
    flags, overrides = parse_flags(_parser(), arguments)
    _check(flags)
    allowed = MODEL_KEYS + _FILE_KEYS if flags.file else MODEL_KEYS
    folder, config = open_target(flags.run, overrides, allowed, flags.trust)
    texts = [sys.stdin.read() if text == "-" else text for text in flags.prompt]

    # These import torch, which a mistake above should not wait for.
    from isotrain.model.generation import Decoding
    from isotrain.model.prompts import encode_prompt
    from isotrain.runtime.decoding import generate
    from isotrain.runtime.runs.stored_description import stored_description
    from isotrain.tools.inference.loading import open_model, settled_for_use
    from isotrain.tools.inference.prompt_file import Question, read_questions

    config = settled_for_use(folder, config)
    description = stored_description(folder, config)

    def encode(text: str) -> Any:
        return encode_prompt(text, flags.system, flags.raw, description, config, flags.image)

    questions = [Question(encode(text), {"prompt": text}) for text in texts]
    if flags.file:
        text_only_flag = None
        if flags.raw:
            text_only_flag = "--raw"
        elif flags.system is not None:
            text_only_flag = "--system"
        questions = read_questions(flags.file, config, description, encode, text_only_flag)
    sampling = flags.max_tokens, flags.temperature, flags.top_p or 1.0
    decoding = Decoding(*sampling, flags.beams, flags.batch)
    run = open_model(folder, config, flags.step, description)
    at_once = decoding.lines(run.device) * _BATCHES_AT_ONCE if flags.file else flags.n
    questions = [question for question in questions for _ in range(flags.n)]
    for start in range(0, len(questions), at_once):
        chunk = questions[start : start + at_once]
        # Each line of a file has a seed of its own, so that a repeated prompt gives new samples.
        offsets = range(start, start + len(chunk)) if flags.file else range(flags.n)
        seeds = [(flags.seed or 0) + offset for offset in offsets]
        answers = generate(run, [question.prompt for question in chunk], decoding, seeds)
        for question, answer in zip(chunk, answers, strict=True):
            _show(question.fields, answer, as_json=flags.json or bool(flags.file))
    return 0


def _show(fields: dict[str, object], answer: Any, as_json: bool) -> None:
    if as_json:
        shown = {name: getattr(answer, name) for name in ("text", "token_ids", "ended_by")}
        print(json.dumps(fields | shown, default=str), flush=True)
        return
    print(answer.text, flush=True)
    if answer.ended_by in _CUT_SHORT:
        print(_CUT_SHORT[answer.ended_by].format(len(answer.token_ids)), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "generate",
        usage="RUN|MODEL (--prompt TEXT | --file FILE) [flags] [key=value ...]",
        description="Continue a prompt with a run's model, in its chat template if it has one.",
        examples=_EXAMPLES,
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder, a model's, or a Hub id")
    add("--prompt", action="append", default=[], metavar="TEXT", help="repeatable; - is stdin")
    add("--file", metavar="FILE", help="a prompt in each line or record; prints JSON lines")
    add(
        "--batch",
        type=int,
        metavar="N",
        help="the most answers in one pass (default: as many as fit, to 64, or 256 on a GPU)",
    )
    add("--n", type=int, default=1, metavar="K", help="sample K answers to each prompt")
    add("--trust", action="store_true", help=trust.FLAG_HELP)
    add("--beams", type=int, default=1, metavar="N", help="search with this many beams")
    add("--image", action="append", default=[], metavar="FILE", help="repeatable; goes first")
    add("--system", metavar="TEXT", help="a system message for the chat template")
    add("--raw", action="store_true", help="use neither the chat template nor data.prefix")
    add("--max-tokens", type=int, default=256, metavar="N", help="most new tokens (default: 256)")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest")
    add("--top-p", type=float, metavar="P", help="sample from this much of the probability")
    add("--seed", type=int, metavar="N", help="seeds the sampling (default: 0)")
    add("--step", type=int, metavar="N", help="a checkpoint's step; 0 is before training")
    add("--json", action="store_true", help="print a JSON line per prompt")
    return parser


def _check(flags: argparse.Namespace) -> None:
    mistakes = []
    if flags.image and flags.raw:
        mistakes.append("--image needs the chat template, and --raw turns it off. Remove --raw.")
    if bool(flags.prompt) == bool(flags.file):
        mistakes.append("Give --prompt or --file, and not both.")
    if flags.file and flags.image:
        mistakes.append('--image goes with --prompt. In a file, give each record its "images".')
    if flags.batch is not None and not flags.file:
        mistakes.append("--batch has no effect without --file. Remove it.")
    if flags.beams > 1 and flags.temperature:
        mistakes.append("--beams searches and --temperature samples. Remove one.")
    for name in ("max_tokens", "beams", "batch", "n"):
        if (value := getattr(flags, name)) is not None and value < 1:
            mistakes.append(f"--{name.replace('_', '-')} {value} must be 1 or more.")
    if not (flags.temperature == 0 or 1e-4 <= flags.temperature < math.inf):
        mistakes.append(f"--temperature {flags.temperature} must be 0, or at least 0.0001.")
    if flags.top_p is not None and not 0 < flags.top_p <= 1:
        mistakes.append(f"--top-p {flags.top_p} must be above 0 and at most 1.")
    if flags.seed is not None and not 0 <= flags.seed < 2**63:
        mistakes.append(f"--seed {flags.seed} must be from 0 to 2**63 - 1.")
    if flags.temperature == 0 and flags.n > 1:
        mistakes.append("--n would repeat one answer. Add --temperature, such as 0.8.")
    if flags.temperature == 0:
        mistakes += [
            f"{name} has no effect without sampling. Add --temperature, such as 0.8."
            for name, value in (("--top-p", flags.top_p), ("--seed", flags.seed))
            if value is not None
        ]
    if mistakes:
        raise UserError(*mistakes)
