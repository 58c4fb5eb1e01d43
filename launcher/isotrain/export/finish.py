"""What follows the ranks' last step: `model/`, and a sample of its text."""

from isotrain.checkpoint.catalog import result_checkpoint
from isotrain.export.model_folder import export_model
from isotrain.inference.generation import Sampling, encode_prompt, generate
from isotrain.job import Job
from isotrain.training.run import Run, to_stderr

_SAMPLE_TOKENS = 200


def finish(job: Job) -> str | None:
    checkpoint = result_checkpoint(job.dir, to_stderr)
    run = export_model(job.dir, job.config, checkpoint, job.dir / "model")
    text = job.config.run.sample
    return None if text is None else _sample(run, text, job.data.seq_len)


def _sample(run: Run, text: str, seq_len: int) -> str:
    prompt = encode_prompt(text, None, False, run.description, run.config)
    # A model has learnt nothing about positions past the length that it was trained at.
    most = max(1, min(_SAMPLE_TOKENS, seq_len - len(prompt.ids)))
    answer = generate(run, prompt, Sampling(most, temperature=0.7, seed=run.config.train.seed))
    replies = run.tokenizer.chat_template or run.description.config.is_encoder_decoder
    return text + ("\n" if replies else "") + answer.text
