"""What the fork server imports once, so that every worker and rank starts warm."""

import gc

import transformers.models.llama.modeling_llama  # noqa: F401  (brings what most models share)

import isotrain.export.finish
import isotrain.preflight.prepare
import isotrain.training.rank  # noqa: F401

# Collections then skip these objects, which also leaves their pages shared between the ranks.
gc.freeze()
