"""Peak memory and time of the output layer and the loss, forward and backward: own and chunked.

python benchmarks/loss_memory.py
python benchmarks/loss_memory.py --precision fp32 --vocabulary 259 --repeats 200

The model's layers are replaced by fixed hidden states, since they cost the same with either loss.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.modeling_outputs import BaseModelOutputWithPast

from isotrain import Task
from isotrain.data.batches.collate import Collator
from isotrain.data.rows import Row
from isotrain.model.skeleton import DTYPES
from isotrain.objectives.chunked import ChunkedLoss
from isotrain.objectives.cross_entropy import Head
from isotrain.objectives.objective import model_loss


class FixedStates(nn.Module):
    def __init__(self, states: torch.Tensor) -> None:
        super().__init__()
        self.states = nn.Parameter(states)

    def get_input_embeddings(self) -> nn.Module:
        return self  # without one, transformers reports no output layer

    def forward(self, **_: Any) -> BaseModelOutputWithPast:
        return BaseModelOutputWithPast(last_hidden_state=self.states)


def measure(work: Callable[[], float]) -> tuple[float, int, float]:
    """The result, the most bytes that the allocator held for it, and the seconds."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result, seconds = timed(work)
        return result, torch.cuda.max_memory_allocated() - before, seconds
    with torch.profiler.profile(profile_memory=True) as profile:
        result, seconds = timed(work)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return result, max(itertools.accumulate(changes)), seconds


def timed(work: Callable[[], float]) -> tuple[float, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--vocabulary", type=int, help="keep only this many of the model's words")
    parser.add_argument("--repeats", type=int, default=0, help="further timings of each loss")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    if arguments.vocabulary:
        model.resize_token_embeddings(arguments.vocabulary)
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=arguments.tokens)
    batch = Collator(pad_id=0)([Row(ids, ids)]).to(device)
    with torch.no_grad():
        states = model.base_model(**batch.inputs, use_cache=False).last_hidden_state
    setattr(model, model.base_model_prefix, FixedStates(states))
    model.to(DTYPES[arguments.precision]).train()

    def work_of(loss: Any) -> Callable[[], float]:
        def work() -> float:
            mean = loss(model, batch) / batch.targets
            mean.backward()
            model.zero_grad()
            return mean.item()

        return work

    works = {"model": work_of(model_loss), "chunked": work_of(ChunkedLoss(model, Task(), Head()))}
    results = {name: measure(work) for name, work in works.items()}
    seconds = {name: result[2] for name, result in results.items()}
    for _, (name, work) in itertools.product(range(arguments.repeats), works.items()):
        seconds[name] = min(seconds[name], timed(work)[1])
    for name, (loss, peak, _) in results.items():
        print(f"{name:<8} loss {loss:.5f}  peak {peak / 2**20:7.1f} MiB  {seconds[name]:.4g} s")
    print(
        f"chunked over model: {results['chunked'][1] / results['model'][1]:.3f} of the memory, "
        f"{seconds['chunked'] / seconds['model']:.2f} of the time"
    )


if __name__ == "__main__":
    main()
