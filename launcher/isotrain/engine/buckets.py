"""Makes the all-reduce of a run without ZeRO follow `reduce_bucket_size`."""

from typing import Any


def reduce_in_buckets(engine: Any) -> None:
    """DeepSpeed would copy 500 million gradients at a time, whatever its settings say."""
    reduce, size = engine.buffered_allreduce_fallback, engine.zero_reduce_bucket_size()

    def in_buckets(grads: Any = None, elements_per_buffer: int = 0) -> None:
        reduce(grads, size)

    engine.buffered_allreduce_fallback = in_buckets
