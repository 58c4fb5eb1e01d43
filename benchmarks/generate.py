"""`generate --file` on SmolLM2-135M-Instruct, beside transformers' `generate` and `generate_batch`.

    python benchmarks/generate.py alpaca_en_demo.json [--prompts 64] [--skip 0]

The file is LLaMA-Factory's sample. Decoding is greedy and in fp32, so every side writes the same
replies, of up to 128 tokens. Each is timed as a whole command, in a process of its own.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, LIMIT = "HuggingFaceTB/SmolLM2-135M-Instruct", 128


def with_transformers(file, batch):
    """With `batch=0`, through `generate_batch`. Prints the replies as `isotrain generate` does."""
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        ContinuousBatchingConfig,
        GenerationConfig,
    )

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    chats = [[{"role": "user", "content": text}] for text in Path(file).read_text().splitlines()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    end, replies = tokenizer.eos_token_id, []
    settings = GenerationConfig(max_new_tokens=LIMIT, eos_token_id=end, pad_token_id=end)
    if not batch:
        cache = ContinuousBatchingConfig(num_blocks=512, block_size=32, max_batch_tokens=512)
        found = model.generate_batch(prompts, settings, continuous_batching_config=cache)
        replies = [output.generated_tokens for output in found.values()]
    prompts.sort(key=len)
    for start in range(0, len(prompts), batch) if batch else ():
        inputs = tokenizer.pad({"input_ids": prompts[start : start + batch]}, return_tensors="pt")
        output = model.generate(**inputs, generation_config=settings)
        for ids in output[:, inputs["input_ids"].shape[1] :].tolist():
            replies.append(ids[: ids.index(end) + 1] if end in ids else ids)
    for ids in replies:
        print(json.dumps({"token_ids": ids}))


def timed(name, *words):
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=Path(__file__).parent, capture_output=True
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr.decode())
    tokens = sum(len(json.loads(line)["token_ids"]) for line in done.stdout.splitlines())
    print(f"{name}: {tokens:,} tokens in {seconds:.1f} s", flush=True)
    return tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--skip", type=int, default=0, help="leave out the file's first records")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64, 0], help="the peer's")
    options = parser.parse_args()
    records = json.loads(options.file.read_text())[options.skip :][: options.prompts]
    texts = [" ".join(f"{record['instruction']} {record['input']}".split()) for record in records]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "prompts.txt")
        file.write_text("\n".join(texts))
        words = ["generate", MODEL, "--file", file, "--max-tokens", LIMIT, "train.precision=fp32"]
        ours, theirs = timed("Isotrain", "-m", "isotrain", *words), []
        for batch in options.batches:
            name = f"generate in batches of {batch}" if batch else "generate_batch"
            call = f"import generate; generate.with_transformers({str(file)!r}, {batch})"
            theirs.append(timed(name, "-c", call))
    print(f"{ours / max(theirs):.2f} times transformers' best speed.")


if __name__ == "__main__":
    main()
