"""The sources `hf` and `saved`: datasets from the Hub, and from `save_to_disk`."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from isotrain.data.files.columnar import arrow_records, without_missing_labels
from isotrain.data.files.inputs import format_by_name
from isotrain.data.files.records import IsHeader, Records, Remark, Skip
from isotrain.data.files.shard_files import ShardFile, list_files
from isotrain.data.source_api import DataItem
from isotrain.support.errors import UserError, cause_of

_HELD_OUT_SPLITS = ("validation", "valid", "dev", "test")


@dataclass(frozen=True)
class Dataset:
    name: str
    dataset: Any
    unit: str = "row"

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for table in self.dataset.with_format("arrow").iter(1024):
            digest.update(" ".join(table.column_names).encode())
            for batch in table.to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()

    def records(self, is_header: IsHeader, remark: Remark, skip: Skip | None = None) -> Records:
        dataset = self.dataset.with_format(None)  # a copy
        _keep_media_encoded(dataset.info.features)
        return without_missing_labels(arrow_records(dataset, self.name), dataset.features.to_dict())


def _keep_media_encoded(kind: Any) -> None:
    import datasets

    if isinstance(kind, datasets.Image | datasets.Audio | datasets.Video):
        kind.decode = False
    elif isinstance(kind, dict):
        for inner in kind.values():
            _keep_media_encoded(inner)
    elif hasattr(kind, "feature"):  # a list
        _keep_media_encoded(kind.feature)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    )


def saved_dataset(item: DataItem, split: str | None = None) -> list[Dataset]:
    import datasets

    name = item.name
    try:
        loaded = datasets.load_from_disk(str(item.path))
    except Exception as error:  # Arrow, JSON and the file system each raise their own kinds
        raise UserError(f"{name}: cannot load this saved data set: {cause_of(error)}.") from error
    if isinstance(loaded, dict):
        return [_one_split(loaded, item, split)]
    if split:
        raise UserError(f"{name} has no splits. Remove `split: {split}`.")
    return [Dataset(name, loaded)]


def hub_dataset(
    item: DataItem,
    subset: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    data_files: str | list[str] | None = None,
) -> list[Dataset] | list[ShardFile]:
    import datasets

    revision = _pinned_commit(item, revision)
    name, part = item.name, {"name": subset, "split": split, "revision": revision}
    try:
        if item.streamed:
            builder = datasets.load_dataset_builder(
                item.location, subset, data_files=data_files, revision=revision
            )
            return _files_of_split(builder.config.data_files, name, split or "train")
        loaded = datasets.load_dataset(item.location, data_files=data_files, **part)
    except UserError:
        raise
    except Exception as error:  # the library and the Hub client raise many kinds
        start = "" if name.startswith("hf:") else "no such file or folder, and "
        raise UserError(
            f"{name}: {start}it did not load as a Hub dataset: {cause_of(error)}. Check the name; "
            f"to choose a part, write [{{path: {name}, subset: NAME, split: NAME}}]."
        ) from error
    return [Dataset(f"{name} ({split})", loaded) if split else _one_split(loaded, item, None)]


def _pinned_commit(item: DataItem, revision: str | None) -> str | None:
    """The commit that the run began with, so that a resume does not follow a branch that moves."""
    from huggingface_hub import dataset_info

    key = f"{item.location}@{revision or 'main'}"
    if key not in item.commits and not item.path.exists():
        # Offline, `datasets` takes its cached copy. Any other failure recurs when it loads.
        with contextlib.suppress(Exception):
            item.commits[key] = str(dataset_info(item.location, revision=revision, timeout=30).sha)
    return item.commits.get(key, revision)


def _files_of_split(splits: dict[str, list[str]], name: str, split: str) -> list[ShardFile]:
    if split not in splits:
        raise UserError(f"{name} streams whole splits, and has {', '.join(map(str, splits))}.")
    # The Hub is asked once for each folder, since a split may have thousands of files.
    wanted = [(folder, file) for folder, _, file in (url.rpartition("/") for url in splits[split])]
    found = {
        (folder, file.name.rpartition("/")[2]): file
        for folder in {folder for folder, _ in wanted}
        for file in list_files(f"{folder}/*", "auto", None)[0].values()
        if format_by_name(Path(file.name))
    }
    if missing := [file for folder, file in wanted if (folder, file) not in found]:
        raise UserError(f"{name}: data.stream cannot read files such as {missing[0]}.")
    return [found[folder, file] for folder, file in wanted]


def _one_split(splits: dict[str, Any], item: DataItem, split: str | None) -> Dataset:
    usual = _HELD_OUT_SPLITS if item.held_out else ("train",)
    wanted = (split,) if split else usual
    for candidate in wanted:
        if candidate in splits:
            return Dataset(f"{item.name} ({candidate})", splits[candidate])
    raise UserError(
        f"{item.name} has no split named {' or '.join(wanted)}. It has {', '.join(splits)}: "
        f"choose one with [{{path: {item.name}, split: NAME}}]."
    )
