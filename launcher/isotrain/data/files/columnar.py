"""Reads Parquet, and the rows of a `datasets` data set."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isotrain.data.files.records import MAX_RECORD, Record, Records, too_large
from isotrain.support.errors import UserError

BATCH_ROWS, _BATCH_BYTES = 256, 1 << 23


def parquet_records(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        # By default Arrow reads ahead through the whole file, which may hold gigabytes of images.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            fitting = file.metadata.num_rows * _BATCH_BYTES // path.stat().st_size
            batches = file.iter_batches(min(BATCH_ROWS, fitting + 1), use_threads=False)
            stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
            features = stored.get("info", {}).get("features") or {}
            yield from without_missing_labels(arrow_records(rows_of(batches), str(path)), features)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"{path}: cannot read it as Parquet: {cause}.") from error


def rows_of(batches: Iterable[Any]) -> Iterable[Record]:
    return (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))


def arrow_records(rows: Iterable[Record], name: str, first: int = 1) -> Records:
    for number, row in enumerate(rows, first):
        if _characters(row) > MAX_RECORD:
            raise too_large(f"{name}, row {number}")
        yield number, {column: _without_nulls(value) for column, value in row.items()}


def without_missing_labels(records: Records, features: dict[str, Any]) -> Records:
    """Turn a `datasets` ClassLabel's -1 into None, and the numbers of tags into their names.

    `features` come from `Features.to_dict`.
    """
    kinds = {name: kind for name, kind in features.items() if isinstance(kind, dict)}
    columns = [name for name, kind in kinds.items() if kind.get("_type") == "ClassLabel"]
    tags = {
        name: dict(enumerate(names))
        for name, kind in kinds.items()
        if name.endswith("tags") and (names := dict(kind.get("feature") or {}).get("names"))
    }
    for number, record in records:
        record |= {name: list(map(names.get, record[name] or ())) for name, names in tags.items()}
        yield number, record | {name: None for name in columns if record.get(name) == -1}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_without_nulls(item) for item in value]
    return value


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str | list) else 0
