"""The fork server imports this module once, so that every worker and rank starts warm."""

import tensorboard.summary.writer.record_writer  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401  (Most models share its imports.)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import isotrain.export.finish
import isotrain.launch.link
import isotrain.launch.steps
import isotrain.preflight.prepare
import isotrain.rank  # noqa: F401

get_checkpoint_conversion_mapping("llama")  # This builds the table for all models, which is slow.
