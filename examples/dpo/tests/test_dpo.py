"""These tests need the package installed: pip install -e '.[test]'"""

import json
import math
import os
import re
from pathlib import Path

import isotrain_dpo
import pytest

from isotrain import UserError, train
from isotrain.cli.main import main
from isotrain.testing import LAYOUTS, check_layouts, tiny_run

os.environ["CUDA_VISIBLE_DEVICES"] = ""

ON = "task=my_dpo"
PAIRS = [
    {
        "prompt": f"{n} + {n * n} =",
        "chosen": f" {n + n * n}",
        "rejected": " no idea" + "!" * (n % 5),
    }
    for n in range(12)
]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def pairs(tmp_path):
    return f"data.train={write(tmp_path / 'pairs.jsonl', PAIRS)}"


def test_every_layout_follows_the_plain_loop(pairs):
    results = check_layouts(ON, pairs, "data.eval=0.25")
    assert results == dict.fromkeys(LAYOUTS, "matches")


def test_it_learns_the_preference_and_resumes_against_the_same_reference(pairs, tmp_path):
    words = [ON, pairs, "schedule=constant", "plugins.lora.enabled=true", "optimizer.lr=1e-2"]
    whole = metrics(tiny_run(*words, "train.steps=6").dir)
    assert whole[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert whole[-1]["loss"] < 0.6 and whole[-1]["reward_accuracy"] == 1
    tiny_run(*words, f"run.dir={tmp_path / 'run'}")
    resumed = tiny_run(*words, "train.steps=6", "cluster.devices=2", f"run.dir={tmp_path / 'run'}")
    for key in ("loss", "reward_margin"):
        expected = [line[key] for line in whole]
        assert [line[key] for line in metrics(resumed.dir)] == pytest.approx(expected, abs=1e-4)


def test_it_agrees_with_trl(pairs, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer

    start = tiny_run().dir / "model"
    # Each step takes all the pairs, so the two orders do not matter.
    words = f"train.steps=4 train.global_batch={len(PAIRS)} train.micro_batch=4 cluster.devices=2"
    words += " parallel.zero=2 optimizer.lr=1e-3 schedule=constant task.beta=0.3"
    run = train([ON, pairs, f"model.name={start}", f"run.dir={tmp_path / 'run'}", *words.split()])
    settings = trl.DPOConfig(
        output_dir=tmp_path / "trl",
        beta=0.3,
        max_steps=4,
        per_device_train_batch_size=len(PAIRS),
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.DPOTrainer(
        str(start),
        args=settings,
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=AutoTokenizer.from_pretrained(start),
    )
    trainer.train()
    ours, theirs = metrics(run.dir), trainer.state.log_history[:4]
    assert ours[-1]["loss"] < 0.5, "the model must have left its reference"
    for line, expected in zip(ours, theirs, strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
        assert line["reward_margin"] == pytest.approx(expected["rewards/margins"], abs=1e-4)


def test_a_chat_gives_the_same_rows_in_each_of_its_forms(tmp_path):
    question = {"role": "user", "content": "2 + 2?"}
    yes, no = ({"role": "assistant", "content": text} for text in ("4", "five"))
    forms = [
        {"prompt": [question], "chosen": "4", "rejected": "five"},
        {"prompt": "2 + 2?", "chosen": [yes], "rejected": [no]},
    ]
    words = [ON, "model.chat_template=chatml", "model.add_tokens=[<|im_start|>,<|im_end|>]"]
    files = [write(tmp_path / f"{number}.jsonl", [form]) for number, form in enumerate(forms)]
    first, second = (metrics(tiny_run(*words, f"data.train={file}").dir)[-1] for file in files)
    assert first["loss"] == second["loss"] < math.log(2)


@pytest.mark.parametrize(
    ("record", "override", "message"),
    [
        (PAIRS[0], "data.pack=true", "data.pack=false"),
        (PAIRS[0], "data.seq_len=4", "line 1.*prompt fills"),
        ({"chosen": "a", "rejected": "b"}, "data.pack=false", "prompt"),
        ({"text": "not a pair"}, "data.pack=false", "chosen"),
    ],
)
def test_what_is_not_a_pair_is_refused(tmp_path, record, override, message):
    with pytest.raises(UserError, match=message):
        tiny_run(ON, override, f"data.train={write(tmp_path / 'bad.jsonl', [record])}")


def test_it_uses_only_the_public_api():
    source = Path(isotrain_dpo.__file__).read_text()
    assert not re.search(r"(from|import) isotrain(\.|_plugins)", source)


def test_plan_and_eval_know_it(pairs, capsys):
    run = tiny_run(ON, pairs, "data.eval=0.25", "train.micro_batch=auto", "optimizer.lr=1e-2")
    assert main(["plan", f"recipe={run.dir / 'config.yaml'}"]) == 0
    capsys.readouterr()
    assert main(["eval", str(run.dir), "--json"]) == 0
    loss = json.loads(capsys.readouterr().out)["eval_loss"]
    assert loss == pytest.approx(run.summary["eval_loss"], abs=1e-4)
    assert loss != pytest.approx(math.log(2), abs=1e-2)  # as against the trained model itself
