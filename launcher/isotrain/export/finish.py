"""What follows the ranks' last step: `model/`, and a sample of its text."""

import torch
from transformers.utils import logging

from isotrain.checkpoint.catalog import result_checkpoint
from isotrain.export.model_folder import export_model
from isotrain.job import Job
from isotrain.training.run import Run, to_stderr

_SAMPLE_TOKENS = 200


def finish(job: Job) -> str | None:
    logging.disable_progress_bar()
    checkpoint = result_checkpoint(job.dir, to_stderr)
    run = export_model(job.dir, job.config, checkpoint, job.dir / "model")
    prompt = job.config.run.sample
    return None if prompt is None else _sample(run, prompt, job.data.seq_len)


def _sample(run: Run, prompt: str, seq_len: int) -> str:
    tokenizer = run.tokenizer
    text, templated = prompt, bool(tokenizer.chat_template)
    if templated:
        messages = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(text, add_special_tokens=not templated).input_ids or [tokenizer.eos_token_id]
    # A model has learnt nothing about positions past the length that it was trained at.
    ids = torch.tensor([ids[-(seq_len - 1) :]])
    torch.manual_seed(run.config.train.seed)
    output = run.model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(_SAMPLE_TOKENS, seq_len - ids.shape[1]),
        do_sample=True,
        temperature=0.7,
        use_cache=True,
    )[0]
    if run.description.config.is_encoder_decoder:
        return f"{prompt}\n{tokenizer.decode(output, skip_special_tokens=True)}"
    new = tokenizer.decode(output[ids.shape[1] :], skip_special_tokens=True)
    return f"{prompt}\n{new}" if templated else prompt + new
