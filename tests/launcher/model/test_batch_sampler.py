"""The batch sampler gives each line what the unmodified model gives it alone."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from isotrain.model.batch_sampler import BatchSampler, suits, trial
from isotrain.model.sampling import Line, SampleRequest, extend

CPU = torch.device("cpu")
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.3}


def model_of(model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | settings)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def groups_of(seed):
    rng, groups = np.random.default_rng(seed), []
    for number in range(7):
        prompt, most = rng.integers(50, size=rng.integers(1, 30)).tolist(), int(rng.integers(1, 25))
        seeds = range(10 * number, 10 * number + rng.integers(1, 5))
        groups.append([Line(SampleRequest(prompt, most, [1, 2, 3], n, 0.8)) for n in seeds])
    return groups


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("most_lines", [3, 64])
def test_a_line_gets_what_it_gets_alone(model_type, most_lines):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = model_of(model_type, **experts if "moe" in model_type else {})
    assert suits(model, 60) and trial(model, CPU, 1e-4)
    groups = groups_of(most_lines)
    sampler = BatchSampler(model, CPU, groups, most_lines)
    while sampler.is_busy:
        assert len(sampler.step()[0]) <= most_lines
    for line in (line for group in groups for line in group):
        alone, prompt = Line(line.request), line.request.prompt_ids
        logits = model(torch.tensor([prompt + line.sample.token_ids])).logits[0, len(prompt) - 1 :]
        for row in logits:
            extend([alone], row[None])
        assert alone.has_ended and alone.sample.token_ids == line.sample.token_ids
        expected = (logits[:-1] / 0.8).log_softmax(1)[
            range(len(logits) - 1), alone.sample.token_ids
        ]
        assert line.sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_what_it_cannot_compute_is_left_to_transformers():
    windowed = model_of("mistral", sliding_window=8)
    assert suits(windowed, 8) and not suits(windowed, 9)
    assert not suits(model_of("mamba"), 8) and not suits(model_of("bloom"), 8)
    assert trial(model_of("gemma2", head_dim=8), CPU, 1e-4) is None  # It caps its scores.


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [0.5, 0.3, 0.15, 0.05, 0]), ({"top_k": 2}, [0.625, 0.375, 0, 0, 0])],
)
def test_tokens_are_drawn_as_often_as_they_are_likely(settings, expected):
    probabilities = torch.tensor([0.5, 0.3, 0.15, 0.05, 0])
    lines = [Line(SampleRequest([0], 1, [], seed, 1.0, **settings)) for seed in range(4000)]
    tokens = extend(lines, probabilities.log().expand(len(lines), -1))
    assert (tokens.bincount(minlength=5) / len(lines)).tolist() == pytest.approx(expected, abs=0.02)
    # The log-probability is the one that a loss computes, whatever top_k leaves.
    found = [line.sample.log_probs[0] for line in lines]
    assert found == pytest.approx(probabilities.log()[tokens].tolist(), abs=1e-6)
    assert lines[0].sample.entropies == pytest.approx([1.14212], abs=1e-4)
