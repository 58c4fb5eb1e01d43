"""A small GRPO run, with rewards, tools and samplers as users write them."""

import json

from isotrain.testing import tiny_run
from support.corpus import save_records

CODE = '''
import asyncio, math, os, random, time

def letters(completions, **kwargs):
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    return [sum("a" <= x <= "z" for x in text) / 8 for text in texts]

async def near(completion_ids, answer, log_metric, log_extra, **kwargs):
    await asyncio.sleep(0)
    log_metric("judged", len(answer))
    log_extra("first", [ids[0] for ids in completion_ids])
    return [-abs(ids[0] - n) / 100 if n else None for ids, n in zip(completion_ids, answer)]

def fragile(prompts, trainer_state, **kwargs):
    fault = os.environ.get("FAULT") if trainer_state.global_step == 1 else None
    if fault == "raise" and "3 + 3 =" in prompts:
        raise KeyError("no")
    if fault == "hang" and "3 + 3 =" in prompts:
        time.sleep(100)
    return [math.nan if fault and p == "3 + 3 =" else random.random() for p in prompts]

def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return f"{a + b}<|im_end|>"

class Counter:
    def reset(self, seed, answer, **kwargs):
        self.count, self.secret = 0, random.randrange(1000)
        return f" ({self.secret})"

    async def bump(self) -> int:
        """Count."""
        self.count += 1
        return self.secret + self.count

    def get_reward(self):
        return self.count + self.secret / 1000

def hotter(requests, run):
    """Samples at another temperature, as a server with other kernels samples other odds."""
    import torch
    from isotrain import Sample
    samples = []
    for request in requests:
        generator, sample = torch.Generator().manual_seed(request.seed), Sample()
        for _ in range(request.max_tokens):
            ids = torch.tensor([request.prompt_ids + sample.token_ids], device=run.device)
            odds = (run.model(ids).logits[0, -1].float().cpu() / 2).log_softmax(0)
            sample.token_ids.append(int(odds.exp().multinomial(1, generator=generator)))
            sample.log_probs.append(float(odds[sample.token_ids[-1]]))
        samples.append(sample)
    return samples
'''
PROMPTS = [{"prompt": f"{n} + {n} =" + " " * (n // 4), "answer": 20 * n} for n in range(6)]


def grpo_words(folder, *words, rewards=("letters",), records=PROMPTS):
    (folder / "mine.py").write_text(CODE)
    return [
        "task=grpo",
        f"task.reward_funcs=[{','.join(f'{folder}/mine.py:{name}' for name in rewards)}]",
        f"data.train={save_records(folder / 'prompts.jsonl', records)}",
        *["data.eval=null", "data.seq_len=48", "train.global_batch=3"],
        *["task.num_generations=4", "task.max_completion_length=8"],
        *(word.replace("MINE", f"{folder}/mine.py") for word in words),
    ]


def grpo_run(folder, *words, **options):
    return tiny_run(*grpo_words(folder, *words, **options)).dir


def rollouts(run, step):
    lines = (run / "rollouts" / f"step-{step}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
