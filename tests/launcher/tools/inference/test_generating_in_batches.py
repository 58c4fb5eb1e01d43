"""`generate --file`, and models that are larger than the device."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import isotrain
from isotrain.data.encoding.vocabulary import Vocabulary
from support.adapting import command, refusal
from support.reference import load_model
from support.tiny import save_model, save_rows

pytestmark = pytest.mark.slow

PROMPTS = ["a", "the longest of these prompts", "two words", "b", "some more words"]
MODELS = {
    "llama": {},
    "gpt2": {"n_positions": 32},  # The longest prompt leaves less room than the others.
    "bloom": {},
    "t5": {},
    "gemma3_text": {"sliding_window": 4},
    "mamba": {"state_size": 4},
    "rwkv": {"attention_hidden_size": 32},  # It takes no mask, so padding would reach its state.
}
CHAT = ("model.chat_template=chatml", 'model.add_tokens=["<|im_start|>","<|im_end|>"]')


def trained(folder, *words, model_type="llama", rows=({"prompt": "a", "completion": "b"},)):
    settings = MODELS[model_type] | {"vocab_size": 259, "initializer_range": 0.3}
    words += (f"model.name={save_model(folder / 'base', model_type, **settings)}",)
    words += (f"data.train={save_rows(folder / 'rows.jsonl', rows)}", f"run.dir={folder / 'run'}")
    return isotrain.train([*words, "model.tokenizer=bytes", "cluster.threads=1"]).dir


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("chat"), *CHAT)


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(PROMPTS))
    return tmp_path / "prompts.txt"


@pytest.mark.parametrize("model_type", MODELS)
def test_a_prompt_gets_what_it_would_get_alone(tmp_path, prompts, capsys, model_type):
    run = trained(tmp_path, model_type=model_type)
    model, tokenizer = load_model(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    for beams in (1, 3) if model_type != "rwkv" else (1,):
        words = ("--file", prompts, "--max-tokens", 6, "--batch", 3, "--beams", beams)
        answers = command(capsys, "generate", run, *words)
        assert [answer["prompt"] for answer in answers] == PROMPTS
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            ids = tokenizer(prompt, return_tensors="pt").input_ids
            most = min(6, 32 - ids.shape[1]) if model_type == "gpt2" else 6
            output = model.generate(ids, max_new_tokens=most, num_beams=beams)[0]
            assert (
                answer["token_ids"] == output[1 if model_type == "t5" else len(ids[0]) :].tolist()
            )


def test_a_sample_follows_its_line_and_not_its_batch(chat, tmp_path, capsys):
    (tmp_path / "same.txt").write_text("a\na\nlonger\n")
    flags = ("--temperature", 2, "--top-p", 0.9, "--max-tokens", 8)
    words = ("generate", chat, "--file", tmp_path / "same.txt", *flags, "--seed", 5)
    together = command(capsys, *words)
    assert together == command(capsys, *words, "--batch", 1)
    assert together[0]["token_ids"] != together[1]["token_ids"]
    (alone,) = command(capsys, "generate", chat, "--prompt", "a", *flags, "--seed", 6)
    assert alone["token_ids"] == together[1]["token_ids"]


def test_the_tokenizer_is_not_copied_for_each_prompt(chat, prompts, capsys, monkeypatch):
    made, make = [], Vocabulary.__init__
    monkeypatch.setattr(Vocabulary, "__init__", lambda *a, **k: made.append(make(*a, **k)))
    command(capsys, "generate", chat, "--file", prompts, "--raw", "--max-tokens", 1)
    assert 0 < len(made) <= 2 < len(PROMPTS)


def test_several_answers_to_a_prompt_keep_its_other_columns(chat, tmp_path, capsys):
    file = save_rows(tmp_path / "asked.jsonl", [{"prompt": text, "id": text * 2} for text in "ab"])
    flags = ("--temperature", 2, "--max-tokens", 8)
    lines = command(capsys, "generate", chat, "--file", file, "--n", 3, *flags)
    assert [line["id"] for line in lines] == ["aa"] * 3 + ["bb"] * 3
    assert len({tuple(line["token_ids"]) for line in lines}) == 6
    (alone,) = command(capsys, "generate", chat, "--prompt", "b", *flags, "--seed", 4)
    assert alone["token_ids"] == lines[4]["token_ids"]


def test_each_form_of_a_record_asks_the_same_question(chat, tmp_path, capsys):
    ask, reply = {"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "blue"}
    records = [
        {"prompt": "Sky?"},
        {"text": "Sky?", "source": "a book"},
        {"prompt": [ask]},
        {"instruction": "Sky?"},
        {"messages": [ask]},
        {"messages": [ask, reply | {"content": ""}]},
        {"conversations": [{"from": "human", "value": "Sky?"}]},
        {"messages": [ask, reply]},
        {"instruction": "Sky?", "output": "blue"},
    ]
    file = save_rows(tmp_path / "test.jsonl", records)
    answers = command(capsys, "generate", chat, "--file", file, "--max-tokens", 6)
    (alone,) = command(capsys, "generate", chat, "--prompt", "Sky?", "--max-tokens", 6)
    assert [answer["token_ids"] for answer in answers] == [alone["token_ids"]] * len(records)
    assert [answer.get("reference") for answer in answers] == [None] * 7 + ["blue"] * 2

    (tmp_path / "faq.csv").write_text("id;question\n1;Sky?\n")
    words = ("--file", tmp_path / "faq.csv", "data.columns.prompt=question", "--max-tokens", 6)
    assert command(capsys, "generate", chat, *words)[0]["token_ids"] == alone["token_ids"]


def test_a_prompt_is_written_in_the_runs_format(tmp_path, capsys):
    rows = [{"instruction": "a", "output": "b"}]
    run = trained(tmp_path, *CHAT, "data.prompt_format=['Q: {instruction} A:']", rows=rows)
    formatted, raw, from_file = (
        command(capsys, "generate", run, "--max-tokens", 6, *words)[0]["token_ids"]
        for words in (
            ["--prompt", "a"],
            ["--raw", "--prompt", "Q: a A:"],
            ["--file", tmp_path / "rows.jsonl"],
        )
    )
    assert formatted == raw == from_file


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        ("", "", "holds no prompt"),
        ('{"prompt": "a"}\n{"question": "b"}', "", r"line 2: its columns"),
        (json.dumps({"prompt": "x" * 3000}), "", "line 1: The prompt has"),
        ('{"instruction": "a"}', "--raw", "--raw is for bare text"),
        ('{"prompt": "a"}', "--prompt a", "not both"),
        ('{"prompt": "a"}', "--beams 2 --temperature 1", "Remove one"),
        ('{"prompt": "a"}', "--batch 0", "1 or more"),
    ],
)
def test_a_bad_file_or_flag_is_refused(chat, tmp_path, capsys, content, words, message):
    (tmp_path / "bad.jsonl").write_text(content)
    assert message in refusal(
        capsys, "generate", chat, "--file", tmp_path / "bad.jsonl", *words.split()
    )


@pytest.mark.parametrize("kind", ["whole", "lora", "dpo", "only model/"])
def test_a_model_larger_than_the_device_gives_the_same_results(tmp_path, prompts, capsys, kind):
    words = {"lora": ["plugins.lora.enabled=true"], "dpo": ["task=dpo"]}.get(kind, [])
    row = {"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"}
    run = trained(tmp_path, *words, "optimizer.lr=0.01", "train.steps=2", rows=[row])
    if kind == "only model/":
        (run / "checkpoints").rename(tmp_path / "gone")
    small = f"cluster.memory_gb={100_000 / 2**30}"
    for asked in (
        ("generate", run, "--file", prompts, "--max-tokens", 4),
        ("eval", run, f"data.eval={tmp_path / 'rows.jsonl'}"),
    ):
        assert command(capsys, *asked, small) == command(capsys, *asked)
    assert isotrain.cli.main.main([*map(str, asked), small]) == 0
    assert "Layers: 2 fetched for each pass" in capsys.readouterr().err


@pytest.mark.gpu
def test_layers_beyond_the_gpu_are_fetched_from_the_host(tmp_path, prompts, capsys):
    asked = ("generate", trained(tmp_path), "--file", prompts, "--max-tokens", 4)
    assert torch.cuda.is_available()
    assert command(capsys, *asked, "cluster.memory_gb=0.00005") == command(capsys, *asked)


def test_a_prompts_system_message_and_history_reach_the_model(chat, tmp_path, capsys):
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, "sabc", strict=True)]
    records = [{"prompt": "c", "system": "s", "history": [["a", "b"]]}, {"messages": messages}]
    words = ("generate", chat, "--file", tmp_path / "a.jsonl", "--max-tokens", 4)
    save_rows(tmp_path / "a.jsonl", records)
    first, second = command(capsys, *words)
    assert first == second
    save_rows(tmp_path / "a.jsonl", [{"prompt": "What is said?", "audio": "a.wav"}])
    assert "data.ignore_columns=[audio]" in refusal(capsys, *words)
