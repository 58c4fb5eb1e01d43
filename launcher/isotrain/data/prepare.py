"""From the config's files to rows: find, tokenize, hold out, mix, pack."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np

from isotrain.config.schema import Config
from isotrain.data import selection
from isotrain.data.added_tokens import tokens_to_add
from isotrain.data.builtin_shapes import BUILTIN_SHAPES
from isotrain.data.cache import Facts, cached, digest_of
from isotrain.data.encoding.vocabulary import Vocabulary, tokenizer_identity
from isotrain.data.report import Tokenized, event_counts, mixture_note, source_notes
from isotrain.data.rows import PreparedData, Rows
from isotrain.data.settings import (
    Settings,
    refuse_unusable_options,
    settle_pad_id,
    settle_seq_len,
    text_config,
)
from isotrain.data.shapes import Shape, shape_identity
from isotrain.data.sources import Source, Sources, find_sources
from isotrain.data.span_corruption import CorruptedRows, Noise, noise_for
from isotrain.data.store import Store, StoreWriter, token_type
from isotrain.data.stored_rows import StoredRows
from isotrain.data.tokenizing import SourceTokenizer, starts_with_text
from isotrain.data.unread import ignored_columns
from isotrain.errors import UserError
from isotrain.quantities import counted


@dataclass(frozen=True)
class _Set:
    rows: Rows
    facts: Facts  # from `selection.write_rows`
    counts: dict[str, int]
    longest: int


def prepare_data(
    config: Config, tokenizer: Any, model_config: Any, shapes: Sequence[Shape] = ()
) -> PreparedData:
    data = config.data
    sources = find_sources(data, config.model.first_rules)
    own_shapes = config.task.shapes()
    known_shapes = (*shapes, *(own_shapes or BUILTIN_SHAPES))
    task = config.task.settled(
        model_config, lambda: starts_with_text(sources.train[0], known_shapes)
    )
    refuse_unusable_options(data, task)
    seq_len, notes = settle_seq_len(data, model_config, tokenizer)
    added = tokens_to_add(config.model.add_tokens)
    vocabulary = None
    if tokenizer is not None:
        vocabulary = Vocabulary(tokenizer, added, data.parse_special_tokens)
    noise = noise_for(data, vocabulary, seq_len) if task.corrupts else None
    text_length = noise.text_length(seq_len) if noise else seq_len
    sizes = (seq_len, text_length, text_config(model_config).vocab_size)
    first_rules = config.model.first_rules
    settings = Settings(task, *sizes, data.pack, first_rules, ignored_columns(data.ignore_columns))
    keyed = asdict(settings) | {"task": task.name}
    if first_rules:  # its caches were made before there were these
        del keyed["first_rules"], keyed["ignored_columns"]
    recipe = [
        [tokenizer_identity(tokenizer), added, data.parse_special_tokens],
        # Packing comes later; only a third party's shape can be refused for it.
        {**keyed, "pack": data.pack and bool(shapes or own_shapes)},
        [shape_identity(shape) for shape in (*shapes, *own_shapes)],
        [version(package) for package in ("isotrain", "tokenizers", "transformers")],
    ]

    def tokenize(group: Sequence[Source]) -> list[Tokenized]:
        return [_tokenize(source, known_shapes, settings, vocabulary, recipe) for source in group]

    train_sources = tokenize(sources.train)
    eval_sources = {name: tokenize(group) for name, group in sources.eval.items()}
    everything = [*train_sources, *(one for group in eval_sources.values() for one in group)]
    _refuse_idle_options(config, everything)
    notes += [note for tokenized in everything for note in source_notes(tokenized, seq_len)]

    train = _select(train_sources, "train", sources.fraction, settings, noise, config.train.seed)
    # Held-out noise ignores the seed, so that runs with different seeds can be compared.
    held_out = {
        name: _select(group, "eval", None, settings, noise, 0)
        for name, group in eval_sources.items()
    }
    if sources.fraction is not None:
        held_out[""] = _select(train_sources, "eval", sources.fraction, settings, noise, 0)
    _refuse_unlabelled(train, held_out, notes)
    notes += _selection_notes(sources, train_sources, eval_sources, train, held_out, settings)

    sets = [train, *held_out.values()]
    noise_key = asdict(noise) if noise else None
    return PreparedData(
        train=train.rows,
        eval={name: one.rows for name, one in held_out.items()},
        task=task.name,
        seq_len=seq_len,
        longest=max(one.longest for one in sets),
        segmented=any(one.facts["segmented"] for one in sets),
        pad_id=settle_pad_id(model_config, tokenizer, settings.vocab_size),
        stop_ids=_stop_ids(train_sources),
        fingerprint=digest_of([train.facts["fingerprint"], noise_key]),
        eval_fingerprint=digest_of(
            [{name: one.facts["fingerprint"] for name, one in held_out.items()}, noise_key]
        ),
        counts={
            "train": train.counts | event_counts(train_sources),
            "eval": {
                name: one.counts | (event_counts(eval_sources[name]) if eval_sources else {})
                for name, one in held_out.items()
            },
            "cached": all(tokenized.cached for tokenized in everything),
        },
        notes=tuple(dict.fromkeys(notes)),
    )


def _stop_ids(sources: Sequence[Tokenized]) -> tuple[int, ...]:
    """A token that also occurs inside a reply would cut that reply short."""
    ends = {id_ for one in sources for id_ in one.facts["stop_ids"]}
    return tuple(sorted(ends.difference(*(one.facts.get("inner_ids", ()) for one in sources))))


def _tokenize(
    source: Source,
    shapes: Sequence[Shape],
    settings: Settings,
    vocabulary: Vocabulary | None,
    recipe: Any,
) -> Tokenized:
    tokens = token_type(settings.vocab_size)
    digests = [file.digest() for file in source.inputs]

    def build(folder: Path) -> Facts:
        with StoreWriter(folder, tokens, decoder=settings.task.aligned) as writer:
            findings = SourceTokenizer(source, shapes, settings, vocabulary, writer).run()
        # Tokens of other content must never be kept under this key.
        if [file.digest() for file in source.inputs] != digests:
            raise UserError(f"{source.name} changed while it was read. Run the command again.")
        return findings.as_facts()

    folder, facts, found = cached(
        ["examples", digests, source.columns, source.prefix, recipe], build
    )
    store = Store(folder, tokens, tuple((file.name, file.unit) for file in source.inputs))
    if not len(store.index):
        raise UserError(f"{source.name} holds no examples: it is empty, or only a header.")
    return Tokenized(source, store, facts, found)


def _select(
    sources: Sequence[Tokenized],
    side: Literal["train", "eval"],
    fraction: float | None,
    settings: Settings,
    noise: Noise | None,
    seed: int,
) -> _Set:
    stores = tuple(tokenized.store for tokenized in sources)
    given = [tokenized.source.weight for tokenized in sources]
    weights = [weight or 1.0 for weight in given] if side == "train" and any(given) else None
    pack_to = settings.seq_len if settings.pack else None

    def build(folder: Path) -> Facts:
        groups = selection.groups_of(stores)
        if fraction is not None:
            groups = groups[selection.held_out(groups["digest"], fraction) == (side == "eval")]
        sizes = np.bincount(groups["store"], minlength=len(stores)).tolist()
        if weights:
            groups = selection.mixed(groups, weights)
        return {**selection.write_rows(folder, stores, groups, pack_to), "before_mixing": sizes}

    key = ["rows", [store.folder.name for store in stores], side, fraction, weights, pack_to]
    folder, facts, _ = cached(key, build)
    rows: Rows = StoredRows(stores, folder)
    if noise:
        rows = CorruptedRows(rows, noise, seed)
    lengths, targets = rows.lengths(np.arange(len(rows))), rows.targets(np.arange(len(rows)))
    counts = {
        "rows": len(rows),
        "examples": facts["examples"],
        "tokens": int(lengths.sum()),
        "labelled_tokens": int(targets.sum()),
    }
    longest_labels = targets.max() if noise else facts["longest_labels"]
    return _Set(rows, facts, counts, int(max(lengths.max(), longest_labels)))


def _refuse_idle_options(config: Config, sources: Sequence[Tokenized]) -> None:
    """A mapping or a prefix must reach at least one of the sources that it was given for."""
    data = config.data
    shared = _options(data.columns, data.prefix)
    mistakes = []
    for tokenized in sources:
        source = tokenized.source
        own = _options(source.columns, source.prefix).items() - shared.items()
        for key, value in sorted(own):
            if key not in tokenized.facts["options_used"]:
                mistakes.append(_idle(f"{key}={value}", key, [tokenized]))
    for key, value in shared.items():
        if not any(key in tokenized.facts["options_used"] for tokenized in sources):
            mistakes.append(_idle(f"data.{key}={value}", key, sources))
    if mistakes:
        raise UserError(*mistakes)


def _options(columns: dict[str, str], prefix: str) -> dict[str, str]:
    options = {f"columns.{ours}": theirs for ours, theirs in columns.items()}
    return options | ({"prefix": prefix} if prefix else {})


def _idle(setting: str, key: str, sources: Sequence[Tokenized]) -> str:
    found = "; ".join(f"{one.source.name} is {one.facts['shapes'][0]}" for one in sources)
    fix = "It goes before a prompt, source or instruction" if key == "prefix" else "Check its name"
    return f"{setting} has no effect: {found}. {fix}, or remove it."


def _refuse_unlabelled(train: _Set, held_out: dict[str, _Set], notes: list[str]) -> None:
    sets = {"data.train": train} | {f"data.eval.{n}".rstrip("."): s for n, s in held_out.items()}
    for key, one in sets.items():
        if not one.counts["labelled_tokens"]:
            raise UserError(
                f"{key} has no labelled token, so it has no loss. If its prompts fill the rows, "
                "raise data.seq_len.",
                *notes,
            )


def _selection_notes(
    sources: Sources,
    train_sources: list[Tokenized],
    eval_sources: dict[str, list[Tokenized]],
    train: _Set,
    held_out: dict[str, _Set],
    settings: Settings,
) -> list[str]:
    notes = []
    if sources.fraction is not None:
        examples = counted(held_out[""].counts["examples"], "example")
        notes.append(f"Held out for evaluation, by content: {examples}.")
    if any(source.weight for source in sources.train):
        facts = train.facts
        notes.append(mixture_note(train_sources, facts["before_mixing"], facts["by_source"]))
    if settings.pack:
        counts = train.counts
        notes.append(
            f"Packed {counted(counts['examples'], 'example')} into {counted(counts['rows'], 'row')}"
            f", {counts['tokens'] / counts['rows'] / settings.seq_len:.1%} full."
        )
    for tokenized in (one for group in eval_sources.values() for one in group):
        digests = tokenized.store.index["input_digest"]
        seen = np.zeros(len(digests), bool)
        for trained in train_sources:
            seen |= np.isin(digests, trained.store.index["input_digest"])
        if seen.any():
            notes.append(
                f"Evaluation examples that are also trained on: {seen.sum():,} "
                f"(the first in {tokenized.store.origin(int(seen.argmax()))})."
            )
    return notes
