"""Writes a data set, a data frame or a list of records as a file that Isotrain reads."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from isotrain.support.errors import UserError


def write_table(table: Any, path: Path, argument: str) -> str:
    """Returns the suffix that the file needs."""
    datasets = sys.modules.get("datasets")  # Whoever has such an object has imported it.
    # `to_parquet` would leave out a transform, which applies only as the records are read.
    if datasets and isinstance(table, datasets.Dataset) and table.format["type"] != "custom":
        table.to_parquet(path)
        return ".parquet"
    if isinstance(table, Mapping):
        keys = ", ".join(map(str, table))
        raise UserError(
            f"{argument}= takes one table, and this maps {keys}. Give one of those, or if they "
            "are its columns, datasets.Dataset.from_dict(...) of it."
        )
    with path.open("w", encoding="utf-8") as file:
        for number, record in enumerate(_records(table, argument), 1):
            record = {"text": record} if isinstance(record, str) else record
            try:
                print(json.dumps(_plain(record)), file=file)
            except TypeError as error:
                raise UserError(f"{argument}=, record {number}: {error}.") from None
    return ".jsonl"


def _records(table: Any, argument: str) -> Iterable[Any]:
    if hasattr(table, "columns") and hasattr(table, "isna"):  # pandas
        if not table.columns.is_unique:
            raise UserError(f"{argument}= has two columns of one name. Rename or drop one.")
        return table.astype(object).where(table.notna(), None).to_dict("records")
    for method in ("to_dicts", "to_pylist"):  # polars and pyarrow
        if hasattr(table, method):
            return getattr(table, method)()
    if not hasattr(table, "__len__"):
        raise UserError(
            f"{argument}= takes a table of known length, and {type(table).__name__} may have no "
            "end. Give list(...) of it, or stream files with data.stream=true."
        )
    return table


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Path) or hasattr(value, "isoformat"):
        return str(value.absolute() if isinstance(value, Path) else value)
    return None if isinstance(value, float) and math.isnan(value) else value
