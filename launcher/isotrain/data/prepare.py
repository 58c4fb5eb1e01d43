"""From the config's files to rows: find, tokenize, hold out, mix, pack."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.config.schema import Config
from isotrain.config.sections.data import DataConfig
from isotrain.config.sections.task import Task
from isotrain.data.added_tokens import all_added_tokens
from isotrain.data.builtin_shapes import BUILTIN_SHAPES
from isotrain.data.cache import Facts
from isotrain.data.encoding.vocabulary import Vocabulary, tokenizer_identity
from isotrain.data.findings import EVENTS
from isotrain.data.images.conflicts import NO_PACKING
from isotrain.data.images.vision import Vision
from isotrain.data.rows import Ints, PreparedData
from isotrain.data.selection import Side, selection
from isotrain.data.settings import (
    DataSettings,
    refuse_unusable_options,
    settings_for,
    settle_pad_id,
    settle_seq_len,
)
from isotrain.data.shapes import Shape, shape_identity
from isotrain.data.shards import Preparer, Tokenized
from isotrain.data.skipping import SkippingRows, check_places, skipped_places
from isotrain.data.sources import Source, find_sources
from isotrain.data.span_corruption import CorruptedRows, Noise, noise_for
from isotrain.data.store import StoredRows
from isotrain.data.stream import Stream, StreamedRows
from isotrain.data.tokenizing import starts_with_text
from isotrain.support.digests import digest_of
from isotrain.support.errors import UserError
from isotrain.support.machine import usable_cores
from isotrain.support.quantities import counted, first_of, format_size

_FAULTS_SHOWN = 20  # summary.json has more.
_WHERE_USED = {
    "prefix": "It goes before a prompt, source or instruction",
    "prompt_format": "Use it on Alpaca records",
    "input_separator": "Use it on Alpaca records that go into a chat template",
}


@dataclass(frozen=True)
class _RowSet:
    rows: StoredRows
    facts: Facts  # from `write_selection`
    counts: dict[str, int]
    longest: int


def prepare_data(
    config: Config,
    tokenizer: Any,
    model_config: Any,
    shapes: Sequence[Shape] = (),
    vision: Vision | None = None,
    commits: dict[str, str] | None = None,
) -> PreparedData:
    """`commits` pin the Hub datasets to the versions that the run began with."""
    data = config.data
    sources = find_sources(data, commits)
    known_shapes = (*shapes, *(config.task.shapes() or BUILTIN_SHAPES))
    task = config.task.settled(
        model_config, lambda: starts_with_text(sources.train[0], known_shapes)
    )
    refuse_unusable_options(data, task)
    seq_len, notes = settle_seq_len(data, model_config, tokenizer)
    settings = settings_for(config, task, model_config, seq_len)
    preparer = preparer_for(config, settings, tokenizer, shapes, None if data.stream else vision)
    noise = noise_for(task, data, preparer.vocabulary, seq_len) if task.corrupts else None
    if noise:
        settings = replace(settings, text_length=noise.text_length(seq_len))

    def tokenize(group: Sequence[Source], limit: int | None = None) -> list[Tokenized]:
        limited = replace(preparer, settings=replace(settings, limit=limit))
        return [_not_empty(limited.tokenize_source(source), seq_len) for source in group]

    skipped = skipped_places(data.skip, [f.name for source in sources.train for f in source.inputs])
    stream = (
        Stream.of(sources.train, config.train.seed, data.shuffle, skipped) if data.stream else None
    )
    if stream:
        train_sources = [_not_empty(window, seq_len) for window in stream.first_windows(preparer)]
        notes += _stream_notes(stream)
    else:
        train_sources = tokenize(sources.train, data.limit)
    eval_sources = {name: tokenize(group) for name, group in sources.eval.items()}
    held_out_sources = [tokenized for group in eval_sources.values() for tokenized in group]
    everything = train_sources + held_out_sources
    _refuse_unused_options(config, everything)
    if image_tokens := max(tokenized.facts.get("image_tokens", 0) for tokenized in everything):
        if data.pack:
            raise UserError(NO_PACKING)
        _refuse_bare_image_tokens(everything)
        notes.append(f"The most image tokens in one example: {image_tokens:,}.")
    notes += [note for tokenized in everything for note in _source_notes(tokenized, seq_len, task)]

    fraction = sources.fraction
    if fraction is not None:
        eval_sources = {"": train_sources}
    train = _select(train_sources, "train", fraction, settings, noise, config.train.seed)
    # Held-out noise ignores the seed, so that runs with different seeds can be compared.
    held_out = {
        name: _select(group, "eval", fraction, settings, noise, 0)
        for name, group in eval_sources.items()
    }
    _refuse_unlabelled(train, held_out, notes)
    if fraction is not None:
        examples = counted(held_out[""].facts["records"], _unit(task))
        notes.append(f"Held out for evaluation, by content: {examples}.")
    notes += _selection_notes(train_sources, train, settings)
    notes += _overlap_notes(train_sources, held_out_sources, task)

    sets = [train, *held_out.values()]
    longest = max(row_set.longest for row_set in sets)
    if stream or task.has_rollout:  # Their rows are not known yet, and may have any length.
        longest = seq_len * task.examples_per_row
    segmented = any(row_set.facts["segmented"] for row_set in sets) or (data.stream and data.pack)
    faults = [fault for tokenized in everything for fault in tokenized.faults]
    notes += [f"Skipped {fault}" for fault in faults[:_FAULTS_SHOWN]]
    noise_key = asdict(noise) if noise else None
    check_places(train.rows, () if stream else skipped)
    skipping = SkippingRows.of(train.rows, skipped)
    # Without labels, a record would still count in a loss that is taken by row.
    by_token = task.generates and not task.has_rollout and (task.has_teacher or task.has_perplexity)
    return PreparedData(
        train=skipping if skipped and by_token else train.rows,
        dropped=frozenset(() if by_token else skipping.skipped),
        eval={name: row_set.rows for name, row_set in held_out.items()},
        task=task.name,
        seq_len=seq_len,
        longest=longest,
        segmented=task.examples_per_row == 1 and segmented,
        pad_id=settle_pad_id(model_config, tokenizer, settings.vocab_size),
        stop_ids=_stop_ids(train_sources),
        fingerprint=digest_of(
            [train.facts["fingerprint"], stream.listing if stream else noise_key]
        ),
        eval_fingerprint=digest_of(
            [{name: row_set.facts["fingerprint"] for name, row_set in held_out.items()}, noise_key]
        ),
        counts={
            "train": train.counts,
            "eval": {name: row_set.counts for name, row_set in held_out.items()},
            "cached": all(tokenized.cached for tokenized in everything),
            **({"bad_records": faults} if faults else {}),
        },
        notes=tuple(dict.fromkeys(notes)),
        image_tokens=image_tokens,
        stream=stream,
        commits=sources.commits,
    )


def preparer_for(
    config: Config,
    settings: DataSettings,
    tokenizer: Any,
    shapes: Sequence[Shape],
    vision: Vision | None,
) -> Preparer:
    data, task_shapes = config.data, config.task.shapes()
    added, vocabulary = all_added_tokens(config.model.add_tokens, tokenizer), None
    if tokenizer is not None:
        vocabulary = Vocabulary(tokenizer, added, data.parse_special_tokens)
    tokenizer_key = [tokenizer_identity(tokenizer), added, data.parse_special_tokens]
    code_key = [
        [shape_identity(shape) for shape in (*shapes, *task_shapes)],
        # A plugin from a notebook has no source to read, but its file is named by its content.
        [Path(s.file).name for s in (config.plugins or {}).values() if s.file and shapes],
        [version(package) for package in ("isotrain", "tokenizers", "transformers")],
    ]
    # Packing changes no token. It is in the key only where a plugin's or a task's shape is used,
    # since tokenizing refuses such a shape's records of several examples under data.pack.
    pack = {"pack": data.pack and bool(shapes or task_shapes)}
    return Preparer(
        (*shapes, *(task_shapes or BUILTIN_SHAPES)),
        settings,
        vocabulary,
        vision,
        lambda used: [tokenizer_key, used.cache_key() | pack, *code_key],
        data.workers or usable_cores(),
    )


def open_stream(
    config: Config, data: PreparedData, model: Any, shapes: Sequence[Shape], **options: Any
) -> StreamedRows:
    """`model` is a `ModelDescription`, and the options are those of `StreamedRows`."""
    task = config.task.settled(model.config, lambda: True)
    settings = settings_for(config, task, model.config, data.seq_len)
    preparer = preparer_for(config, settings, model.tokenizer, shapes, None)
    return StreamedRows(data.stream, preparer, **options)


def _stop_ids(sources: Sequence[Tokenized]) -> tuple[int, ...]:
    """A token that also occurs inside a reply would cut that reply short."""
    stops = {id_ for tokenized in sources for id_ in tokenized.facts["stop_ids"]}
    inner = {id_ for tokenized in sources for id_ in tokenized.facts.get("inner_ids", ())}
    return tuple(sorted(stops - inner))


def _not_empty(tokenized: Tokenized, seq_len: int) -> Tokenized:
    name = tokenized.source.name
    if len(tokenized.store):
        return tokenized
    if tokenized.faults:
        raise UserError(f"No record of {name} is good. The first is {tokenized.faults[0]}")
    if {"left_out", "too_long"} & tokenized.facts["counts"].keys():
        raise UserError(
            f"Every record of {name} is left out. If its prompts fill the rows, raise "
            f"data.seq_len from {seq_len}."
        )
    raise UserError(f"{name} holds no examples: it is empty, or only a header.")


def _select(
    sources: Sequence[Tokenized],
    side: Side,
    fraction: float | None,
    settings: DataSettings,
    noise: Noise | None,
    seed: int,
) -> _RowSet:
    stores = tuple(tokenized.store for tokenized in sources)
    given = [tokenized.source.weight for tokenized in sources]
    weights = [weight or 1.0 for weight in given] if side == "train" and any(given) else None
    pack_to = settings.seq_len if settings.pack else None
    folder, facts = selection(stores, side, fraction, weights, pack_to)
    rows = StoredRows(stores, folder, settings.task.aligned)
    if noise:
        rows = CorruptedRows(stores, folder, noise, seed)
    lengths, targets = rows.lengths(np.arange(len(rows))), rows.targets(np.arange(len(rows)))
    counts = {
        "rows": len(rows),
        "examples": facts["examples"],
        "tokens": int(lengths.sum()),
        "labelled_tokens": int(targets.sum()),
    }
    if side == "train" or fraction is None:  # A source's events are counted once.
        for event in EVENTS:
            counts[event] = sum(tokenized.facts["counts"].get(event, 0) for tokenized in sources)
    longest_labels = targets.max() if noise else facts["longest_labels"]
    longest = max(lengths.max(), longest_labels)
    if (count := settings.task.examples_per_row) > 1:  # Each example may be padded to the longest.
        longest = count * max(store.column("length").max() for store in stores)
    return _RowSet(rows, facts, counts, int(longest))


def _refuse_unused_options(config: Config, sources: Sequence[Tokenized]) -> None:
    """A mapping or a prefix must reach at least one of the sources that it was given for."""
    data = config.data
    shared = _options(data.columns, data.prefix)
    used = {key for tokenized in sources for key in tokenized.facts["options_used"]}
    mistakes = []
    for tokenized in sources:
        source = tokenized.source
        per_source = _options(source.columns, source.prefix).items() - shared.items()
        for key, value in sorted(per_source):
            if key not in tokenized.facts["options_used"]:
                mistakes.append(_no_effect(f"{key}={value}", key, [tokenized]))
    for key, value in shared.items():
        if key not in used:
            mistakes.append(_no_effect(f"data.{key}={value}", key, sources))
    for key in ("prompt_format", "input_separator"):
        if key not in used and getattr(data, key) != getattr(DataConfig(), key):
            mistakes.append(_no_effect(f"data.{key}", key, sources))
    if mistakes:
        raise UserError(*mistakes)


def _options(columns: dict[str, str], prefix: str) -> dict[str, str]:
    options = {f"columns.{name}": column for name, column in columns.items()}
    return options | ({"prefix": prefix} if prefix else {})


def _no_effect(setting: str, key: str, sources: Sequence[Tokenized]) -> str:
    found = "; ".join(f"{data.source.name} is {data.facts['shapes'][0]}" for data in sources)
    fix = _WHERE_USED.get(key, "Check its name")
    return f"{setting} has no effect: {found}. {fix}, or remove it."


def _refuse_bare_image_tokens(sources: Sequence[Tokenized]) -> None:
    """An image token without an image would be filled from another row's image in the batch."""
    for tokenized in sources:
        if place := tokenized.facts["first"].get("bare_image_tokens"):
            where = tokenized.store.where(*place)
            raise UserError(f"{where}: it has the model's image token and no image. Remove that.")


def _refuse_unlabelled(train: _RowSet, held_out: dict[str, _RowSet], notes: list[str]) -> None:
    sets = {"data.train": train} | {f"data.eval.{n}".rstrip("."): s for n, s in held_out.items()}
    for key, row_set in sets.items():
        if not row_set.counts["labelled_tokens"]:
            raise UserError(
                f"{key} has no labelled token, so it has no loss. If its prompts fill the rows, "
                "raise data.seq_len.",
                *notes,
            )


def _unit(task: Task) -> str:
    """A pair is one record and one row, though the model reads its replies as examples."""
    return "record" if task.examples_per_row > 1 else "example"


def _firsts(tokenized: Tokenized, task: Task) -> Ints:
    """The first example of each of the task's units."""
    joined = tokenized.store.column("joined")
    return np.flatnonzero(~joined) if task.examples_per_row > 1 else np.arange(len(joined))


def _source_notes(tokenized: Tokenized, seq_len: int, task: Task) -> Iterator[str]:
    source, facts, store = tokenized.source, tokenized.facts, tokenized.store
    held = counted(len(_firsts(tokenized, task)), _unit(task))
    if len(store.files) > 1:
        held += f" in {len(store.files):,} files"
    shapes = "; ".join(facts["shapes"][:4])
    yield f"{source.name}: {shapes}, {held}{' (cached)' if tokenized.cached else ''}."
    yield from source.notes
    for remark, numbers in facts["remarks"].items():
        yield f"{first_of([source.inputs[number].name for number in numbers])}: {remark}."
    for event, words in EVENTS.items():
        if count := facts["counts"].get(event):
            first = store.where(*facts["first"][event])
            yield f"{words.format(seq_len=seq_len)}: {count:,} (the first in {first})."


def _stream_notes(stream: Stream) -> Iterator[str]:
    total = sum(source.weight or 0 for source in stream.sources)
    for source in stream.sources:
        size = format_size(sum(file.size for file in source.inputs))
        note = f"Streaming {source.name}: {counted(len(source.inputs), 'shard')} of {size}"
        if len(stream.sources) > 1:
            note += f", for {(source.weight or 0) / total:.1%} of the rows"
        yield f"{note}."
    yield "What follows is of the first pieces alone."


def _selection_notes(
    sources: list[Tokenized], train: _RowSet, settings: DataSettings
) -> Iterator[str]:
    if any(tokenized.source.weight for tokenized in sources):
        sizes, shares = train.facts["before_mixing"], train.facts["by_source"]
        parts = (
            f"{data.source.name} {share / sum(shares):.1%} ({share / max(1, size):.3g} times over)"
            for data, size, share in zip(sources, sizes, shares, strict=True)
        )
        yield f"Each epoch mixes {', '.join(parts)}."
    if settings.pack:
        counts = train.counts
        yield (
            f"Packed {counted(counts['examples'], 'example')} into {counted(counts['rows'], 'row')}"
            f", {counts['tokens'] / counts['rows'] / settings.seq_len:.1%} full."
        )


def _overlap_notes(train: list[Tokenized], held_out: list[Tokenized], task: Task) -> Iterator[str]:
    def keys(tokenized: Tokenized) -> Any:
        prompts, whole = map(tokenized.store.column, ("prompt_digest", "input_digest"))
        return np.where(prompts, prompts, whole)[_firsts(tokenized, task)]

    what = "whose prompt is" if task.takes_scores or task.examples_per_row > 1 else "that are"
    for tokenized in held_out:
        seen = np.isin(keys(tokenized), np.concatenate(list(map(keys, train))))
        if seen.any():
            store, example = tokenized.store.find(int(_firsts(tokenized, task)[seen.argmax()]))
            yield (
                f"Evaluation {_unit(task)}s {what} also trained on: {seen.sum():,} "
                f"(the first in {store.origin(example)})."
            )
