"""`isotrain import`, on files of our own in the other tools' formats."""

import json
import socket
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import isotrain
from isotrain.cli.main import main
from isotrain.config.convert import flatten
from isotrain.config.schema import GROUPS
from isotrain.config.validate import types_of
from isotrain_plugins.importer.table import Rule, load_table
from support.reference import read_metrics
from support.tiny import save_model, save_rows

AXOLOTL = {"base_model": "org/base", "datasets": [{"path": "rows.jsonl", "type": "alpaca"}]}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
FACTORY = {"model_name_or_path": "org/base", "do_train": True, "dataset": "notes"}
V1 = {"model": "org/base", "train_dataset": "data/sets.yaml"}
DATASETS = {
    "notes": {"file_name": "notes.json"},
    "faq": {"hf_hub_url": "org/faq", "subset": "en", "columns": {"prompt": "q", "response": "a"}},
    "pairs": {
        "file_name": "pairs.json",
        "ranking": True,
        "formatting": "sharegpt",
        "columns": {"messages": "talk", "chosen": "good", "rejected": "bad"},
    },
    "films": {"file_name": "f.json", "formatting": "sharegpt", "columns": {"videos": "v"}},
    "odd": {"file_name": "o.json", "formatting": "sharegpt", "tags": {"user_tag": "guest"}},
}


@pytest.fixture
def imported(tmp_path, monkeypatch, capsys):
    """Gives the exit status, the recipe's text and the notes. No socket may be opened."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(DATASETS))
    Path("data/sets.yaml").write_text("a: {path: a.json, source: local, converter: alpaca}")

    def run(values, *flags):
        Path("job.yml").write_text(values if isinstance(values, str) else yaml.safe_dump(values))
        with monkeypatch.context() as patch:
            patch.delattr(socket, "socket")
            status = main(["import", "job.yml", *flags])
        return status, *capsys.readouterr()

    return run


def axolotl(**values):
    return AXOLOTL | values


def dataset(**values):
    return axolotl(datasets=[{"path": "rows.jsonl", "type": "chat_template", **values}])


TRANSLATED = {
    "batch": (
        axolotl(micro_batch_size=2, gradient_accumulation_steps=3),
        {"train.global_batch": 24, "train.micro_batch": 2, "cluster.devices": 4},
    ),
    "batch_size": (axolotl(micro_batch_size=2, batch_size=6), {"train.global_batch": 24}),
    "splits share a batch": (
        axolotl(tensor_parallel_size=2, context_parallel_size=2, fsdp_version=2),
        {"train.global_batch": 1, "parallel.tensor": 2, "parallel.zero": 2},
    ),
    "axolotl's defaults": (
        AXOLOTL,
        {"data.seq_len": 512, "data.drop_long": True, "schedule.warmup_ratio": 0.03},
    ),
    "steps win": (axolotl(max_steps=7, num_epochs=3), {"train.steps": 7, "train.epochs": None}),
    "a share as steps": (axolotl(warmup_steps=0.2), {"schedule.warmup_ratio": 0.2}),
    "no warm-up": (
        axolotl(lr_scheduler="constant", warmup_steps=9),
        {"schedule.name": "constant", "schedule.warmup_steps": 0},
    ),
    "optimizer": (
        axolotl(optimizer="paged_adamw_8bit", learning_rate=2e-4, cosine_min_lr_ratio=0.1),
        {"optimizer.name": "adamw_8bit", "schedule.min_lr": 2e-5},
    ),
    "QLoRA": (
        axolotl(**LORA | {"adapter": "qlora"}, load_in_4bit=True, load_in_8bit=False),
        {"plugins.nf4.enabled": True, "plugins.lora.rank": 4, "run.export": "adapter"},
    ),
    "LoRA's keys without it": (axolotl(lora_r=4), {"plugins.lora.enabled": False}),
    "a regular expression": (
        axolotl(adapter="lora", lora_target_modules=r".*\.(q|v)_proj"),
        {"plugins.lora.targets": [r"re:.*\.(q|v)_proj"]},
    ),
    "FSDP": (
        axolotl(fsdp_config={"offload_params": True, "activation_checkpointing": True}),
        {"parallel.zero": 3, "parallel.offload": "all", "plugins.recompute.enabled": True},
    ),
    "DeepSpeed": (
        axolotl(deepspeed={"zero_optimization": {"stage": 2, "overlap_comm": True}}),
        {"parallel.zero": 2, "deepspeed_file": None},
    ),
    "evaluation": (
        axolotl(val_set_size=0.1, evals_per_epoch=2, early_stopping_patience=5),
        {"data.eval": 0.1, "eval.per_epoch": 2, "plugins.early_stop.enabled": True},
    ),
    "no evaluation": (
        axolotl(val_set_size=0, evals_per_epoch=2),
        {"data.eval": None, "eval.per_epoch": None},
    ),
    "a Hub set": (
        dataset(path="org/set", name="en", split="train[:5%]", field_messages="talk"),
        {
            "data.train": [
                {
                    "path": "hf:org/set",
                    "subset": "en",
                    "split": "train[:5%]",
                    "columns": {"messages": "talk"},
                }
            ]
        },
    ),
    "a format of one's own": (
        dataset(type={"system_prompt": "Hi. ", "format": "{{{instruction}}}"}),
        {"data.prompt_format": ["Hi. {{instruction}}"]},
    ),
    "an interpolation stays text": (
        axolotl(output_dir="${oc.env:HOME}"),
        {"run.dir": "${oc.env:HOME}"},
    ),
    "LLaMA-Factory's defaults": (
        FACTORY,
        {
            "data.train": "data/notes.json",
            "data.input_separator": "\n",
            "train.global_batch": 32,
            "train.epochs": 3,
            "train.precision": "fp32",
            "schedule.name": "linear",
            "plugins.lora.rank": 8,
            "plugins.recompute.enabled": True,
        },
    ),
    "its columns": (
        FACTORY | {"dataset": "notes, faq", "lora_target": "q_proj,v_proj", "max_samples": 9},
        {
            "data.train": [
                "data/notes.json",
                {
                    "path": "hf:org/faq",
                    "subset": "en",
                    "columns": {"instruction": "q", "output": "a"},
                },
            ],
            "plugins.lora.targets": ["q_proj", "v_proj"],
            "data.limit": 9,
        },
    ),
    "its preferences": (
        FACTORY | {"dataset": "pairs", "stage": "dpo", "pref_loss": "simpo"},
        {"task.name": "simpo", "task.beta": 0.1},
    ),
    "its v1": (
        V1 | {"peft_config": {"name": "lora"}, "dist_config": {"name": "fsdp2"}},
        {"plugins.lora.dropout": 0.05, "parallel.zero": 3, "schedule.name": "constant"},
    ),
}


@pytest.mark.parametrize(("values", "expected"), TRANSLATED.values(), ids=TRANSLATED)
def test_a_key_is_translated(imported, values, expected):
    status, recipe, notes = imported(values, "--devices", "4")
    assert status == 0, notes
    config = flatten(isotrain.compose_recipe(recipe))
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (axolotl(tf32=True, liger_rope=True), "only speed or memory: liger_rope, tf32."),
        (axolotl(lora_r=4), "no effect in this job: lora_r."),
        (axolotl(chat_template="qwen3"), "axolotl's qwen3, so the tokens may differ"),
        (axolotl(gradient_accumulation_steps=2), "mean losses"),
        (AXOLOTL, "--devices: this is the batch of 1."),
        (FACTORY | {"template": "qwen"}, "The tokens may differ"),
    ],
)
def test_what_is_dropped_or_differs_is_said(imported, values, said):
    status, _, notes = imported(values)
    assert status == 0 and said in notes


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (
            axolotl(qat={"group_size": 32}, lerning_rate=1),
            ["qat: Isotrain has no", "lerning_rate:"],
        ),
        (axolotl(optimizer="sophia"), ["optimizer: Isotrain has no equal of sophia"]),
        (axolotl(plugins=["this.Plugin"]), ["plugins: this.Plugin"]),
        (dataset(type="this.transform"), ["datasets[0].type: this.transform"]),
        (dataset(roles={"user": ["guest"]}), ["does not read guest"]),
        (dataset(split="train[:9]"), ["datasets[0].split: a file has no splits"]),
        (axolotl(val_set_size=200), ["val_set_size: Isotrain holds out a share"]),
        (axolotl(micro_batch_size="two"), ["micro_batch_size: Input should be"]),
        (axolotl(unfrozen_parameters=["lm_head.weight[:8]"]), ["not rows"]),
        (axolotl(adapter="lora", lora_target_modules=["lm_head"]), ["no adapter on lm_head"]),
        (
            axolotl(datasets=[{"path": "a.json", "type": f"alpaca:{s}"} for s in ("chat", "phi")]),
            ["datasets[1].type: a recipe has one data.prompt_format"],
        ),
        ({"base_model": "org/base"}, ["no training data"]),
        (FACTORY | {"dataset": "absent,films,odd"}, ["absent", "no sound or video", "guest"]),
        (FACTORY | {"dataset_dir": "nowhere"}, ["nowhere/dataset_info.json"]),
        (FACTORY | {"stage": "ppo", "use_galore": True}, ["stage:", "use_galore:"]),
        ({"model": {"name": "ours"}}, ["not a training config"]),
        ("base_model: !!python/object/apply:os.getcwd []", ["tag"]),
    ],
)
def test_what_has_no_equal_is_refused_by_name(imported, values, said):
    status, recipe, notes = imported(values)
    assert (status, recipe) == (2, "")
    assert all(words in notes for words in said), notes
    assert "this" not in sys.modules


def test_a_secret_is_not_repeated(imported):
    for key in ("swanlab_api_key", "my_api_key"):
        assert "hunter2" not in "".join(imported(axolotl(**{key: "hunter2"}))[1:])


def test_a_recipe_that_cannot_train_is_printed_with_what_it_needs(imported):
    status, recipe, notes = imported(axolotl(**LORA, load_in_8bit=True, peft_use_dora=True))
    assert status == 2 and "dora: true" in recipe and "dora=true needs each weight" in notes


@pytest.mark.parametrize("values", [axolotl(**LORA, optimizer="sgd"), FACTORY, V1])
def test_train_points_to_import_in_one_line(imported, capsys, values):
    imported(values)
    assert main(["train", "recipe=job.yml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "isotrain import job.yml" in line


def test_a_recipe_may_use_those_names_as_helpers():
    recipe = "{base_model: a, datasets: b, model: {name: '${base_model}'}, "
    assert isotrain.compose_recipe(recipe + "data: {train: '${datasets}'}}").model.name == "a"


TABLES = [
    file.name.removesuffix(".yaml")
    for file in (resources.files("isotrain_plugins.importer") / "tables").iterdir()
]


@pytest.mark.parametrize("name", [name for name in TABLES if "dataset" not in name])
def test_a_table_names_only_keys_that_exist(name):
    known = set(flatten(isotrain.compose_recipe("model: {name: a}"))) | {"model.config"}
    for group, members in GROUPS.items():
        known |= {f"{group}.{key}" for member in members.values() for key in types_of(member)}
    named = set(load_table(name).start)
    for rule in load_table(name).keys.values():
        rule = Rule(to=rule) if isinstance(rule, str) else rule
        named |= {rule.to, rule.needs and rule.needs.partition("=")[0]}
        named |= {key for chosen in rule.choices.values() for key in chosen}
    assert named - known <= {None, "note", "refuse"}


KEYS = sorted({key for name in TABLES for key in load_table(name).keys} | {"fsdp_config", "tokens"})
SCALARS = st.sampled_from([0, 1, -1, 2.5, True, False, "", "x", "auto", "lora", "1"])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.just("name"), SCALARS)


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from([AXOLOTL, AXOLOTL | LORA, FACTORY, V1]),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2),
)
def test_any_value_gives_a_recipe_or_a_message(imported, job, odd):
    status, recipe, notes = imported(job | odd)
    assert (status == 0 and recipe) or (status == 2 and notes)


@pytest.mark.slow
def test_an_imported_job_trains(tmp_path):
    model = save_model(tmp_path / "base", vocab_size=259, max_position_embeddings=512)
    rows = [{"instruction": "Sky?", "output": "blue"}, {"instruction": "x" * 400, "output": "y"}]
    rows.append({"instruction": "Add", "input": "1 1", "output": "2"})
    job = axolotl(base_model=str(model), tokenizer_config="bytes", sequence_len=300, max_steps=2)
    job |= {"adapter": "lora", "lora_target_modules": r".*\.1\.self_attn\.(q|v)_proj"}
    job |= {"datasets": [{"path": str(save_rows(tmp_path / "rows.jsonl", rows)), "type": "alpaca"}]}
    (tmp_path / "job.yml").write_text(yaml.safe_dump(job | {"micro_batch_size": 2}))
    command = [sys.executable, "-m", "isotrain", "import", tmp_path / "job.yml"]
    (tmp_path / "recipe.yaml").write_bytes(subprocess.check_output(command))
    run = isotrain.train([f"recipe={tmp_path / 'recipe.yaml'}", f"run.dir={tmp_path / 'run'}"])
    assert [line["tokens"] for line in read_metrics(run.dir)] == [len("blue2") + 2] * 2
    assert run.summary["data"]["train"]["too_long"] == 1
    assert run.summary["plugins"]["lora"]["layers"] == 2
    assert (run.dir / "model/adapter_model.safetensors").is_file()


def test_a_grpo_job_counts_prompts_and_names_its_rewards_files(imported):
    trl = {"reward_funcs": ["mine.rewards.short"], "num_generations": 4, "use_vllm": True}
    trl |= {"max_completion_length": 64, "scale_rewards": False, "beta": 0.01}
    job = AXOLOTL | {"rl": "grpo", "trl": trl, "datasets": [{"path": "prompts.jsonl"}]}
    job |= {"micro_batch_size": 6, "gradient_accumulation_steps": 2, "sequence_len": 100}
    status, text, _ = imported(job | {"learning_rate": 1e-5, "vllm": {"port": 8000}})
    config = isotrain.compose_recipe(text)
    assert (status, config.train.global_batch, config.data.seq_len) == (0, 3, 164)
    assert config.task.reward_funcs == ["mine/rewards.py:short"]
    assert (config.task.scale_rewards, config.task.beta) == ("none", 0.01)
    status, _, errors = imported(job | {"micro_batch_size": 5, "trl": trl | {"min_p": 0.1}})
    assert status == 2 and "10 completions" in errors and "trl.min_p" in errors
