"""`generate` and `eval` on finished runs."""

import io
import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import isotrain
from isotrain.cli.main import main
from support.adapting import command, refusal
from support.reference import load_model, read_metrics
from support.tiny import save_model, save_rows

pytestmark = pytest.mark.slow

ANSWERS = {"sky?": "blue", "grass?": "green", "snow?": "white", "coal?": "black"}


def chats(answers):
    return [
        {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": answer}]}
        for ask, answer in answers.items()
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Has learnt four chats by heart. Its training file is gone, and the folder has moved."""
    folder = tmp_path_factory.mktemp("chat")
    data = save_rows(folder / "train.jsonl", chats(ANSWERS))
    seen = save_rows(folder / "seen.jsonl", chats(ANSWERS))
    new = save_rows(folder / "new.jsonl", chats({"fire?": "red"}))
    settings = f"""model.name={save_model(folder / "base", max_position_embeddings=96)}
        model.pretrained=false model.tokenizer=bytes model.chat_template=chatml
        model.add_tokens=["<|im_start|>","<|im_end|>"] data.train={data}
        data.eval={{seen:{seen},new:{new}}} train.steps=150 train.global_batch=4 train.micro_batch=4
        cluster.threads=1 optimizer.lr=5e-3 checkpoint.every=75 eval.every=75
        run.dir={folder / "run"}"""
    isotrain.train(settings.split())
    data.unlink()
    return shutil.move(folder / "run", folder / "moved")


def prompts(*texts):
    return [word for text in texts for word in ("--prompt", text)]


@pytest.mark.parametrize("settings", [[], ["plugins.int8.enabled=true"]], ids=["float", "int8"])
def test_generate_uses_the_chat_template_and_stops(run, capsys, settings):
    answers = command(capsys, "generate", run, *prompts(*ANSWERS), *settings)
    assert {answer["prompt"]: answer["text"] for answer in answers} == ANSWERS
    assert {answer["ended_by"] for answer in answers} == {"stop_token"}


def test_generate_prints_the_answer_alone(run, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("grass?"))
    assert main(["generate", "--max-tokens", "3", str(run), "--prompt", "-"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "gre\n"
    assert "Stopped after 3 tokens" in printed.err


def test_no_library_writes_among_the_results(run):
    words = ["generate", run, "--json", "--prompt", "sky?"]
    done = subprocess.run(
        [sys.executable, "-m", "isotrain", *words], capture_output=True, text=True
    )
    assert json.loads(done.stdout)["text"] == "blue"
    assert "accelerator" not in done.stderr


def test_a_raw_prompt_continues_as_the_exported_model_does(run, capsys):
    ids = AutoTokenizer.from_pretrained(run / "model")("a b", return_tensors="pt").input_ids
    expected = load_model(run / "model").generate(ids, max_new_tokens=8)[0, ids.shape[1] :]
    (answer,) = command(capsys, "generate", run, "--raw", "--prompt", "a b", "--max-tokens", 8)
    assert answer["token_ids"] == expected.tolist()


def test_sampling_follows_its_seed_and_ends_with_the_positions(run, capsys):
    words = ("generate", run, "--raw", "--prompt", "x" * 90, "--temperature", 50, "--seed")
    first, again, other = (command(capsys, *words, seed)[0] for seed in (1, 1, 2))
    assert first == again != other
    assert (first["ended_by"], len(first["token_ids"])) == ("positions", 6)


@pytest.mark.parametrize("step", [75, 150])
def test_eval_repeats_the_runs_own_figures(run, capsys, step):
    flags = ["--step", step] if step == 75 else ["train.micro_batch=1"]
    (result,), recorded = command(capsys, "eval", run, *flags), read_metrics(run)[step - 1]
    for key in ("step", "eval_loss", "eval_tokens", "eval_loss/seen", "eval_loss/new"):
        assert result[key] == pytest.approx(recorded[key], abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(recorded["eval_loss"]), rel=1e-4)


def test_eval_takes_other_data_and_quantises_the_trained_weights(run, capsys):
    words = ("eval", run, f"data.eval={run.parent / 'new.jsonl'}")
    (exact,), (int8,) = (
        command(capsys, *words),
        command(capsys, *words, "plugins.int8.enabled=true"),
    )
    assert exact["eval_loss"] == pytest.approx(read_metrics(run)[-1]["eval_loss/new"], abs=1e-5)
    assert 0 < abs(int8["eval_loss"] / exact["eval_loss"] - 1) < 0.02


def test_eval_packs_rows_on_a_cpu_for_a_run_that_used_flash_attention(run, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (result,) = command(capsys, "eval", run, "model.attention=flash_attention_2", "data.pack=true")
    assert result["eval_loss"] == pytest.approx(read_metrics(run)[-1]["eval_loss"], abs=1e-5)


def test_an_encoder_decoder_gets_its_prefix_and_its_held_out_fraction(tmp_path, capsys):
    rows = [{"source": f"{n}", "target": f"={n % 2}"} for n in range(20)]
    settings = f"""model.name={save_model(tmp_path / "t5", "t5")} model.pretrained=false
        model.tokenizer=bytes data.train={save_rows(tmp_path / "rows.jsonl", rows)} data.eval=0.3
        data.prefix=odd: cluster.threads=1 train.steps=10 train.micro_batch=8 optimizer.lr=1e-2
        run.dir={tmp_path / "run"}"""
    run = isotrain.train(settings.split()).dir
    recorded = read_metrics(run)[-1]["eval_loss"]
    assert command(capsys, "eval", run)[0]["eval_loss"] == pytest.approx(recorded, abs=1e-5)

    answer, raw = (
        command(capsys, "generate", run, "--max-tokens", 5, *words)[0]["token_ids"]
        for words in (["--prompt", "7"], ["--raw", "--prompt", "odd:7"])
    )
    ids = torch.tensor([AutoTokenizer.from_pretrained(run / "model")("odd:7").input_ids])
    assert (
        answer == raw == load_model(run / "model").generate(ids, max_new_tokens=5)[0, 1:].tolist()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate RUN/checkpoints --prompt a", "Give the run's own folder"),
        ("generate RUN/../nowhere --prompt a", "no such folder"),
        ("generate RUN --prompt a optimizer.lr=1", "optimizer.lr has no effect here"),
        ("generate RUN --prompt a data.eval=x", "data.eval has no effect here"),
        ("generate RUN --prompt a plugins.recompute.enabled=true", "serves training alone"),
        ("generate RUN --prompt a plugins.int8.outliers=3", "Add plugins.int8.enabled=true"),
        ("generate RUN --prompt a --temprature 1", "not a flag"),
        ("generate RUN --prompt a --top-p 0.9", "Add --temperature"),
        ("generate RUN --prompt a --temperature nan", "--temperature nan must be"),
        ("generate RUN --prompt a --max-tokens 0", "1 or more"),
        ("generate RUN --prompt a --raw --system b", "--system needs a chat template"),
        (f"generate RUN --prompt {'a' * 96} --raw", "96 positions"),
        ("eval RUN --step 3", "It has: 75, 150"),
        ("eval RUN data.eval=null", "no evaluation data"),
        ("eval RUN data.eval=missing.jsonl", "data.eval"),
    ],
)
def test_refusals(run, capsys, words, message):
    assert message in refusal(capsys, *words.replace("RUN", str(run)).split())
