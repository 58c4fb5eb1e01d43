"""Tools and environments over several turns."""

import itertools
import os
import random
import signal
import time

import pytest
from transformers import AutoTokenizer

from isotrain.testing import tiny_run
from support.corpus import save_records
from support.grpo import grpo_run, rollouts
from support.hosts import Launcher
from support.reference import read_metrics

pytestmark = pytest.mark.slow

PROMPTS = [{"prompt": "Go.", "answer": n} for n in (1, 2)]
CALLS = ['{"name": "add", "arguments": {"a": 1, "b": 2}}', '{"name": "bump", "arguments": {}}']
TOKENS = ["<|im_start|>", "<|im_end|>", *(f"<tool_call>{call}</tool_call>" for call in CALLS)]
TOKENS.append('<tool_call>{"name": "absent"}</tool_call>')


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A model in which each call is one token, and which mostly writes those or ends its turn."""
    from support.reference import load_model

    folder = tmp_path_factory.mktemp("caller")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    data = save_records(folder / "chat.jsonl", [{"messages": chat}])
    made = ("model.chat_template=chatml", 'model.add_tokens=["<|im_start|>","<|im_end|>"]')
    base = tiny_run(*made, f"data.train={data}", "data.eval=null").dir / "model"
    model, tokenizer = load_model(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(TOKENS[2:])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    # Feature 0 is large at every position, so its weight in the output layer acts as a bias.
    model.get_input_embeddings().weight.data[:, 0] = 1
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(TOKENS[1:]), 0] = 1.2
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return (
        f"model.name={folder / 'model'}",
        *[
            "model.pretrained=true",
            "model.tokenizer=null",
            "data.seq_len=900",
            "train.global_batch=2",
        ],
        *["task.tools=[MINE:add]", "task.environment=MINE:Counter"],
        *["task.max_completion_length=120", "task.num_generations=8"],
    )


def test_results_enter_as_the_template_writes_them_and_do_not_train(tmp_path, words):
    run = grpo_run(tmp_path, *words, "train.steps=1", records=PROMPTS)
    tokenizer, lines = AutoTokenizer.from_pretrained(run / "model"), rollouts(run, 1)
    results, end = set(), tokenizer.convert_tokens_to_ids("<|im_end|>")
    for line in lines:
        secret = int(line["prompt"][0]["content"].removeprefix("Go. (").removesuffix(")"))
        told = [message for message in line["completion"] if message["role"] == "tool"]
        given = [
            id_ for id_, own in zip(line["completion_ids"], line["sampled"], strict=True) if not own
        ]
        text = tokenizer.decode(given).replace("<|im_start|>assistant\n", "").replace("\n", "")
        assert text == "".join(f"<|im_start|>tool{one['content']}<|im_end|>" for one in told)
        assert given.count(end) == len(told)  # What a tool types stays text.
        counts = [int(one["content"]) - secret for one in told if one["name"] == "bump"]
        assert counts == list(range(1, len(counts) + 1))
        assert line["rewards"]["Counter"] >= len(counts) + secret / 1000
        results |= {one["content"] for one in told if one["name"] != "bump"}
    assert results == {"3<|im_end|>", "{'error': 'Tool absent not found.'}"}
    assert '"name": "bump"' in tokenizer.decode(lines[0]["prompt_ids"])
    assert len({str(line["prompt"]) for line in lines}) > 8
    trained = sum(sum(line["sampled"]) for line in lines if line["advantage"])
    assert read_metrics(run)[0]["tokens"] == trained


def test_an_exact_run_is_killed_ten_times_and_keeps_its_tool_turns(tmp_path, words):
    words = (*words, "train.exact=true", "train.precision=bf16", "train.steps=14")
    words += ("task.max_completion_length=60", "task.num_generations=4", "checkpoint.every=1")
    whole, run = grpo_run(tmp_path, *words, records=PROMPTS), tmp_path / "run"
    layouts = ["cluster.devices=2 parallel.zero=2", "train.micro_batch=3"]
    layouts += ["cluster.devices=2 parallel.zero=3", "cluster.devices=3 parallel.zero=1"]
    draw = random.Random(0)
    for step, layout in zip(range(1, 12), itertools.cycle(layouts)):
        command = ["train", f"recipe={whole / 'config.yaml'}", f"run.dir={run}", *layout.split()]
        with Launcher(command, cwd=tmp_path) as launcher:
            if step > 10:
                assert launcher.wait().status == 0
                break
            launcher.until((run / "rollouts" / f"step-{step + 1}.jsonl").exists)
            time.sleep(draw.uniform(0, 0.05))
            os.kill(launcher.pid, signal.SIGKILL)
            assert launcher.wait().status == -signal.SIGKILL
    for step in range(1, 15):
        assert rollouts(whole, step) == rollouts(run, step)
    assert read_metrics(whole)[-1]["digest"] == read_metrics(run)[-1]["digest"]
    assert any(0 in line["sampled"] for line in rollouts(whole, 2))
