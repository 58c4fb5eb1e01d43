"""Brings a snapshot to the host and to the disk a block at a time, while training goes on."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

_BLOCK_BYTES = 1 << 26


class HostCopier:
    """Copies tensors to the host. Create it on the training thread, when the state is final."""

    def __init__(self, device: torch.device) -> None:
        self._stream = None
        if device.type == "cuda":
            # On the training stream, every kernel of the next step would wait behind the copy.
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))
            self._pinned = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)

    def blocks(self, tensor: Tensor) -> Iterator[np.ndarray]:
        """The tensor's bytes. Each block is valid only until the next is requested."""
        for block in _bytes_of(tensor).split(_BLOCK_BYTES):
            if self._stream is not None and block.is_cuda:
                with torch.cuda.stream(self._stream):
                    block = self._pinned[: len(block)].copy_(block, non_blocking=True)
                self._stream.synchronize()
            yield block.numpy()

    def copy(self, tensor: Tensor) -> Tensor:
        """Copy with numpy, which uses this thread alone. torch would start a second thread pool."""
        copied = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        target = _bytes_of(copied).numpy()
        for number, block in enumerate(self.blocks(tensor)):
            target[number * _BLOCK_BYTES :][: len(block)] = block
        return copied


def write_safetensors(tensors: dict[str, Tensor], path: Path, copier: HostCopier) -> dict[str, Any]:
    """Write the file, and return its record for the manifest.

    safetensors' own writer needs every tensor on the host at once, and its file must be read back
    to be hashed.
    """
    # The widest come first, which keeps every tensor aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    entries, size = {}, 0
    for name, tensor in ordered.items():
        entries[name] = {
            "dtype": _name_of(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [size, size + tensor.nbytes],
        }
        size += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    digest = xxhash.xxh3_128(header)
    with path.open("wb") as file:
        file.write(header)
        for tensor in ordered.values():
            for block in copier.blocks(tensor):
                digest.update(block.data)
                file.write(block.data)
    return {"bytes": len(header) + size, "xxh3_128": digest.hexdigest()}


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    ((_, stored),) = safetensors.deserialize(
        safetensors.torch.save({"": torch.zeros(1, dtype=dtype)})
    )
    return str(stored["dtype"])
