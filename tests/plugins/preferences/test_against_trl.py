"""Each loss and its gradient agree with TRL's, on the same rows."""

import importlib

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import isotrain
from isotrain.testing import tiny_run
from support.corpus import save_records
from support.preferences import JUDGED, PAIRS, task_and_data
from support.reference import read_metrics

pytestmark = pytest.mark.slow
pytest.importorskip("trl")

STEPS, ROWS = 4, 6
# Our overrides, and TRL's module, trainer and settings. Its `aot` on one pair is the smoothed loss.
CASES = {
    "dpo": ("task=dpo", "trl", "DPO", {}),
    "ipo": ("task=dpo task.loss_type=ipo", "trl", "DPO", {"loss_type": ["ipo"]}),
    "smoothed and supervised": (
        "task=dpo task.label_smoothing=0.2 task.sft_weight=0.5",
        *("trl", "DPO"),
        {"loss_type": ["aot", "sft"], "loss_weights": [1, 0.5], "label_smoothing": 0.2},
    ),
    "orpo": ("task=orpo", "trl.experimental.orpo", "ORPO", {}),
    "simpo": (
        "task=simpo task.gamma=0.7 task.label_smoothing=0.1",
        *("trl.experimental.cpo", "CPO"),
        {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 0.7, "label_smoothing": 0.1},
    ),
    "reward": (
        "task=reward task.centering=0.1",
        "trl",
        "Reward",
        {"center_rewards_coefficient": 0.1},
    ),
    "kto": ("task=kto task.undesirable_weight=1.5", "trl", "KTO", {"undesirable_weight": 1.5}),
}


@pytest.fixture(scope="module")
def start():
    return tiny_run().dir / "model"


def trl_trainer(module, name, settings, start, records, folder):
    from datasets import Dataset

    # TRL's means are over a micro-batch. Ours are over a pair, and KTO's over the global batch.
    micro_batch = ROWS if name == "KTO" else 1
    trl = importlib.import_module(module)
    arguments = getattr(trl, f"{name}Config")(
        output_dir=folder,
        max_steps=STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=ROWS // micro_batch,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    auto = AutoModelForSequenceClassification if name == "Reward" else AutoModelForCausalLM
    return getattr(trl, f"{name}Trainer")(
        auto.from_pretrained(start),
        args=arguments,
        train_dataset=Dataset.from_list(records),
        # Its ORPO and CPO would add a BOS that this tokenizer itself does not.
        processing_class=AutoTokenizer.from_pretrained(start, bos_token=None),
    )


@pytest.mark.parametrize("case", CASES)
def test_it_agrees(case, start, tmp_path):
    overrides, module, name, settings = CASES[case]
    records = (JUDGED if name == "KTO" else PAIRS)[:ROWS]
    if name == "Reward":  # Both sides need the same head to start from.
        start = tiny_run(*task_and_data(tmp_path, "reward")).dir / "model"
    else:
        overrides, settings = f"{overrides} task.beta=0.3", settings | {"beta": 0.3}
    trainer = trl_trainer(module, name, settings, start, records, tmp_path / "trl")
    if name == "KTO":  # It shuffles once, which decides each row's neighbour.
        by_prompt = {record["prompt"]: record for record in records}
        records = [by_prompt[prompt] for prompt in trainer.train_dataset["prompt"]]
    trainer.train()

    words = f"{overrides} train.steps={STEPS} train.global_batch={ROWS}"
    words += " train.micro_batch=4 optimizer.lr=3e-3 schedule=constant data.shuffle=false"
    files = [f"model.name={start}", f"data.train={save_records(tmp_path / 'rows.jsonl', records)}"]
    ours = read_metrics(isotrain.train([*words.split(), *files, f"run.dir={tmp_path}/run"]).dir)
    assert ours[-1]["loss"] < 0.97 * ours[0]["loss"]
    assert name != "KTO" or ours[-1]["kl"] > 0.1
    for line, trl_line in zip(ours, trainer.state.log_history[:STEPS], strict=True):
        assert line["loss"] == pytest.approx(trl_line["loss"], abs=1e-4)
        assert line["grad_norm"] == pytest.approx(trl_line["grad_norm"], rel=1e-3)
        margin = trl_line["margin" if name == "Reward" else "rewards/margins"]
        assert line["reward_margin"] == pytest.approx(margin, abs=1e-4)
