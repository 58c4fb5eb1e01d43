"""From the config's files to rows."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.config.schema import Config
from isotrain.data.cache import cached, digest_of
from isotrain.data.rows import PreparedData
from isotrain.data.store import Store, StoreWriter
from isotrain.data.stored_rows import MEMBER, ROW, StoredRows
from isotrain.errors import UserError


def prepare_data(
    config: Config, tokenizer: Any, model_config: Any, shapes: Sequence[Any] = ()
) -> PreparedData:
    data = config.data
    seq2seq = bool(getattr(model_config, "is_encoder_decoder", False))
    seq_len = data.seq_len or min(1024, getattr(model_config, "max_position_embeddings", 1024))

    def store_of(name: Any) -> Store:
        if name == "builtin:python-docs":
            from pydoc_data.topics import topics

            text = "\n".join(topics.values())
        elif isinstance(name, str) and Path(name).is_file():
            text = Path(name).read_text(encoding="utf-8")
        else:
            raise UserError(f"{name}: no such file.")

        def build(folder: Path) -> dict[str, Any]:
            with StoreWriter(folder, "<u4", decoder=not seq2seq) as writer:
                if name.endswith(".jsonl"):
                    for line, row in enumerate(map(json.loads, text.splitlines()), 1):
                        labels = np.array(row.get("labels", row["input_ids"]))
                        writer.add(np.array(row["input_ids"]), labels, 0, line)
                else:
                    ids = np.array([*tokenizer(text)["input_ids"], tokenizer.eos_token_id])
                    for start in range(0, len(ids), seq_len):
                        writer.add(ids[start : start + seq_len], None, 0, 1)
            return {}

        key = ["draft", text, seq_len, seq2seq, tokenizer and len(tokenizer)]
        return Store(cached(key, build)[0], "<u4", ((name, "line"),))

    def rows_of(store: Store, chosen: Any) -> StoredRows:
        def build(folder: Path) -> dict[str, Any]:
            members, rows = np.zeros(len(chosen), MEMBER), np.zeros(len(chosen), ROW)
            members["example"] = chosen
            rows["first"], rows["members"] = np.arange(len(chosen)), 1
            for column in ("length", "targets"):
                rows[column] = store.index[column][chosen]
            members.tofile(folder / "members")
            rows.tofile(folder / "rows")
            return {}

        return StoredRows((store,), cached([store.folder.name, chosen.tolist()], build)[0])

    store = store_of(data.train or "builtin:python-docs")
    everything = np.arange(len(store.index))
    train, held_out = rows_of(store, everything), {}
    if isinstance(data.eval, float):
        order = np.argsort(store.index["input_digest"])
        count = max(1, round(data.eval * len(order)))
        train = rows_of(store, np.sort(order[count:]))
        held_out[""] = rows_of(store, np.sort(order[:count]))
    elif data.eval:
        other = store_of(data.eval)
        held_out[""] = rows_of(other, np.arange(len(other.index)))
    return PreparedData(
        train=train,
        eval=dict(held_out),
        task="seq2seq" if seq2seq else "causal",
        seq_len=seq_len,
        longest=max(int(r.lengths(np.arange(len(r))).max()) for r in (train, *held_out.values())),
        segmented=False,
        pad_id=getattr(tokenizer, "pad_token_id", None) or 0,
        stop_ids=(),
        fingerprint=train.folder.name,
        eval_fingerprint=digest_of([rows.folder.name for rows in held_out.values()]),
        counts={},
        notes=(),
    )
