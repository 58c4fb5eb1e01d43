"""Adds micro-batch gradients locally, then reduces the sum to its owning shard once per step."""

LAYOUT_ONLY = True
