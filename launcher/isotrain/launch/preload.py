"""The fork server imports this module once, so that no worker or rank repeats the imports."""

import tensorboard.summary.writer.record_writer  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401  (Most models share its imports.)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import isotrain.launch.link
import isotrain.launch.worker_calls
import isotrain.preflight.prepare
import isotrain.rank
import isotrain.training.export.finish  # noqa: F401
from isotrain.config.plugins import build_plugins
from isotrain.config.schema import Config
from isotrain.runtime.plugin_manager import Plugins

get_checkpoint_conversion_mapping("llama")  # This builds the table for all models, which is slow.
# Otherwise each child would import and inspect the built-in plugins as it unpickles its config.
Plugins(Config(plugins=build_plugins({}, [], keep_absent=False)))
