"""What follows the ranks' last step: `model/`, and a sample of its text."""

import contextlib

import torch

from isotrain.model.generation import Decoding
from isotrain.model.prompts import encode_prompt
from isotrain.runtime.decoding import generate
from isotrain.runtime.job import Job
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run, to_stderr
from isotrain.training.checkpoint.catalog import result_checkpoint
from isotrain.training.checkpoint.input_digests import with_own_plugin_files
from isotrain.training.export.model_folder import export_model
from isotrain.training.stored_model import trained_model

_SAMPLE_TOKENS = 200


def finish(job: Job) -> str | None:
    config = with_own_plugin_files(job.dir, job.config)
    checkpoint = result_checkpoint(job.dir, to_stderr, fresh=True)
    run = export_model(job.dir, config, checkpoint, job.dir / "model")
    if config.run.sample is None:
        return None
    if job.facts.device == "cuda" or Plugins(config).any_has_trait("SHRINKS_WEIGHTS"):
        # Load it as `generate` does: that is faster on a GPU, and smaller over a quantised base.
        with contextlib.suppress(torch.OutOfMemoryError):
            run = trained_model(job.dir, config, checkpoint=checkpoint, note=lambda text: None)
    return _sample(run, config.run.sample, job.data.seq_len)


def _sample(run: Run, text: str, seq_len: int) -> str:
    prompt = encode_prompt(text, None, False, run.description, run.config)
    # A model has learnt nothing about positions past the length that it was trained at.
    most = max(1, min(_SAMPLE_TOKENS, seq_len - len(prompt.ids)))
    (answer,) = generate(run, [prompt], Decoding(most, temperature=0.7), [run.config.train.seed])
    is_reply = run.tokenizer.chat_template or not prompt.context
    return text + ("\n" if is_reply else "") + answer.text
