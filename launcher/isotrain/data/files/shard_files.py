"""The source `url`, and a stream's shards: files on a disk, or at an address that fsspec knows."""

import gzip
import io
import re
import uuid
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from isotrain.data.files.inputs import format_by_name
from isotrain.data.files.listing import HIDDEN, data_files
from isotrain.data.source_api import DataItem
from isotrain.support.digests import file_digest, file_stamp, stream_digest
from isotrain.support.errors import Outage, UserError, cause_of

_READ_AHEAD = 1 << 22  # bytes
_CHECKSUMS = ("ETag", "etag", "blob_id")  # what object stores and the Hub call them


@dataclass(frozen=True)
class ShardFile:
    name: str  # a path or an address
    format: str
    encoding: str | None
    size: int
    stamp: str  # It changes with the content, and may also change without it.
    has_checksum: bool = False  # whether the stamp is the object store's digest of the content
    content: str | None = None  # its digest, if the corpus is small enough to hash at the start

    @classmethod
    def local(cls, path: Path, format: str, encoding: str | None) -> "ShardFile":
        return cls(str(path.absolute()), format, encoding, path.stat().st_size, file_stamp(path))

    @property
    def is_local(self) -> bool:
        return "://" not in self.name

    def read_digest(self) -> str:
        if self.is_local:
            return file_digest(Path(self.name))
        try:
            with self.open() as file:
                return stream_digest(file)
        except Exception as error:  # Each file system raises its own kinds.
            raise read_error(error, self.name, f"{self.name}: cannot read it") from error

    def open(self) -> Any:
        from fsspec.core import url_to_fs

        system, path = url_to_fs(self.name)
        opened = system.open(path, "rb", block_size=_READ_AHEAD)
        checksum = _checksum(self.name, opened.details) if self.has_checksum else None
        if opened.size != self.size or checksum not in (None, self.stamp):
            raise ValueError("it has changed since the run began")
        # fsspec's own `readline` takes no limit, and would read an endless line whole.
        return io.BufferedReader(opened, _READ_AHEAD // 64)

    def check_unchanged(self) -> None:
        if self.is_local and file_stamp(Path(self.name)) != self.stamp:
            raise ValueError("it has changed since the run began")


def url_files(item: DataItem, format: str, encoding: str | None) -> list[ShardFile]:
    if not item.streamed:
        raise UserError(
            f"{item.key}={item.name}: only data.train reads an address, with data.stream=true."
            " Set that, or download the files."
        )
    found, of_folder = list_files(item.name, format, encoding)
    if not found:
        raise UserError(f"{item.key}={item.name}: no file is there.")
    return [found[name] for name in data_files(item, list(found), format, of_folder)]


def list_files(
    address: str, format: str, encoding: str | None
) -> tuple[dict[str, ShardFile], bool]:
    """The visible files at an address or glob, by path, and whether the address is a folder."""
    from fsspec.core import url_to_fs

    try:
        system, path = url_to_fs(address)
        is_glob = bool(re.search(r"[*?\[]", path)) and not system.exists(path)
        found = (system.glob if is_glob else system.find)(path, detail=True)
        found = {name: info or system.info(name) for name, info in found.items()}
    except Exception as error:  # Each file system raises its own kinds.
        raise read_error(error, address, f"{address}: cannot list it") from error
    files, root = {}, PurePath(path).parts
    for name, info in found.items():
        inside = [part for part in PurePath(name).parts if part not in root]
        if info["type"] != "file" or any(part.startswith(HIDDEN) for part in inside):
            continue
        kind = format if format != "auto" else format_by_name(PurePath(name)) or "text"
        if "file" in system.protocol:
            files[name] = ShardFile.local(Path(name), kind, encoding)
            continue
        # Without a checksum a change cannot be seen, so each start gives the file a new stamp.
        checksum, url = _checksum(address, info), system.unstrip_protocol(name)
        stamp = checksum or uuid.uuid4().hex
        files[name] = ShardFile(url, kind, encoding, info["size"], stamp, bool(checksum))
    return files, not is_glob and list(found) != [path]


def _checksum(address: str, info: dict[str, Any]) -> str | None:
    if address.startswith("http"):  # A web server's ETag is often made of the size and the time.
        return None
    return next((str(info[key]).strip('"') for key in _CHECKSUMS if info.get(key)), None)


def read_error(error: Exception, address: str, what: str) -> UserError:
    """An `Outage`, unless waiting is no use: a missing file or package, no access, bad data."""
    lasting = FileNotFoundError | PermissionError | ImportError | ValueError | gzip.BadGzipFile
    kind = Outage if "://" in address and not isinstance(error, lasting) else UserError
    return kind(f"{what}: {cause_of(error)}.")
