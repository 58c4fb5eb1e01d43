"""Recognises out-of-memory errors, and says what helps."""

import re

from isotrain.support.errors import causes

MEMORY_ADVICE = """\
To use less memory without changing the result:
  - lower train.micro_batch, or set train.micro_batch=auto;
  - with several devices, raise parallel.zero, parallel.tensor or parallel.pipeline,
    or for long rows parallel.context;
  - on a GPU, set parallel.offload=optimizer; on a CPU, lower cluster.devices.
A lower data.seq_len or train.precision=bf16 also helps, and starts a new run.
`isotrain plan`, with the same arguments, predicts the memory of each layout."""

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|not enough memory"
    r"|std::bad_alloc|_ALLOC_FAILED",
    re.I,
)


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError)
        or (isinstance(cause, RuntimeError | OSError) and _OUT_OF_MEMORY.search(str(cause)))
        for cause in causes(error)
    )
