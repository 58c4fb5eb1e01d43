"""Each shipped recipe composes, plans at its real size, and trains as a shrunken copy."""

import json
import math
import re
import shlex

import pytest

import isotrain
from isotrain.cli.main import main
from isotrain.compose.library import PARENTS, Library, data_folder
from isotrain.compose.stages import compose_stages
from support.corpus import save_records, save_shards
from support.encoders import save_encoder
from support.images import save_image_chats, save_image_model
from support.preferences import JUDGED, PAIRS
from support.tiny import save_model

RECIPES = {
    name: path
    for name, path in Library().recipes.items()
    if path.is_relative_to(data_folder() / "recipes") and not name.startswith(PARENTS)
}


def decoder(model_type, layers, width, inner, heads, groups, vocabulary, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        **more,
    }


# The models' sizes, so that no test needs the Hub.
MODELS = {
    "openai-community/gpt2": {"model_type": "gpt2"},
    "distilbert/distilbert-base-uncased": {"model_type": "distilbert"},
    "sentence-transformers/all-MiniLM-L6-v2": decoder("bert", 6, 384, 1536, 12, 12, 30522),
    "google-t5/t5-small": {"model_type": "t5", "decoder_start_token_id": 0},
    "HuggingFaceTB/SmolLM2-135M-Instruct": decoder(
        "llama", 30, 576, 1536, 9, 3, 49152, tie_word_embeddings=True
    ),
    "HuggingFaceTB/SmolLM2-360M-Instruct": decoder(
        "llama", 32, 960, 2560, 15, 5, 49152, tie_word_embeddings=True
    ),
    "HuggingFaceTB/SmolVLM-256M-Instruct": {
        "model_type": "idefics3",
        "text_config": decoder("llama", 30, 576, 1536, 9, 3, 49280),
        "pad_token_id": 2,
    },
    "meta-llama/Meta-Llama-3-8B-Instruct": decoder("llama", 32, 4096, 14336, 32, 8, 128256),
    "meta-llama/Llama-3.1-8B-Instruct": decoder("llama", 32, 4096, 14336, 32, 8, 128256),
    "meta-llama/Meta-Llama-3-70B-Instruct": decoder("llama", 80, 8192, 28672, 64, 8, 128256),
    "Qwen/Qwen3-8B": decoder("qwen3", 36, 4096, 12288, 32, 8, 151936, head_dim=128),
    "Qwen/Qwen3-30B-A3B": decoder("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, head_dim=128),
    "mistralai/Mistral-7B-Instruct-v0.3": decoder(
        "mistral", 32, 4096, 14336, 32, 8, 32768, sliding_window=None
    ),
}


def command_of(name):
    """The overrides in the recipe's opening line."""
    words = shlex.split(RECIPES[name].read_text().splitlines()[0])
    assert words[:3] == ["#", "isotrain", "train"]
    return [word for word in words[3:] if word != "-m"]


def config_of(name):
    """For a recipe with stages, that of the first."""
    return compose_stages(command_of(name))[0].config


@pytest.fixture(params=RECIPES)
def name(request, tmp_path, monkeypatch):
    if "optuna" in request.param:
        pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    monkeypatch.chdir(tmp_path)
    return request.param


def write_data(folder):
    sums = [(f"{n} and {n}?", f"{2 * n}.") for n in range(60)]
    chats = [
        {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}]}
        for ask, reply in sums
    ]
    pairs = [{"source": ask, "target": reply} for ask, reply in sums]
    files = {"chats": chats, "pairs": pairs, "preferences": PAIRS, "judged": JUDGED}
    files["problems"] = [{"question": ask, "answer": reply.rstrip(".")} for ask, reply in sums]
    files["labelled"] = [{"text": row["completion"], "label": row["label"]} for row in JUDGED]
    files["queries"] = [{"anchor": ask, "positive": reply} for ask, reply in sums]
    files["relevance"] = [
        {"query": ask, "document": reply, "label": len(reply) % 2} for ask, reply in sums
    ]
    (folder / "train.conll").write_text("".join(f"ba O\n{n} B-NUMBER\n\n" for n in range(60)))
    for name, rows in files.items():
        save_records(folder / f"{name}.jsonl", rows)
    for number, file in enumerate(("notes.txt", "train.txt", "val.txt")):
        (folder / file).write_text(" ".join(str(n * n + number) for n in range(300)))
    for name in ("corpus", "books"):
        save_shards(folder / name, 2, 40)


def test_the_opening_command_composes(name):
    first = compose_stages(command_of(name))[0]
    assert first.config.run.name == (f"{name}-{first.name}" if first.name else name)
    assert "Needs" in RECIPES[name].read_text().splitlines()[1]


@pytest.mark.slow
def test_a_shrunken_copy_trains(name, tmp_path):
    config = config_of(name)
    write_data(tmp_path)
    splits = {axis: min(n, 2) for axis, n in config.degrees.items() if axis != "data"}
    devices = max(math.prod(splits.values()), min(config.cluster.devices, 2))
    devices *= 2 if config.plugins.deferred_reduce.enabled is True else 1
    smaller = ["cluster=local", "cluster.hosts=1", f"cluster.devices={devices}"]
    smaller += [f"parallel.{axis}={degree}" for axis, degree in splits.items()]
    smaller += ["train.steps=2", "train.global_batch=2", "schedule.warmup_steps=0"]
    smaller += ["data.seq_len=64", "run.sample=null", "run.tensorboard=false", "cluster.threads=1"]
    if config.data.train == "pictures.jsonl":
        smaller += [f"model.name={save_image_model(tmp_path / 'model', 'idefics3')}"]
        smaller += [f"data.train={save_image_chats(tmp_path)}", "data.eval=0.3"]
    elif config.task.name in ("masked", "tag"):
        smaller += [f"model.name={save_encoder(tmp_path / 'model', 'distilbert')}"]
    elif config.model.name:
        model_type = MODELS[config.model.name]["model_type"].removeprefix("distil")
        smaller += [f"model.name={save_model(tmp_path / 'model', model_type)}"]
        smaller += ["model.tokenizer=bytes"]
    elif config.data.stream:
        sizes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128}
        smaller += [f"model.config.{key}={size}" for key, size in sizes.items()]
        smaller += ["model.tokenizer=bytes", "data.eval=books"]
    if config.task.has_teacher:
        smaller += [f"task.teacher={save_model(tmp_path / 'teacher', vocab_size=261)}"]
    if config.data.train == "problems.jsonl":
        smaller += ["task.max_completion_length=4"]
    if config.data.train.startswith("builtin:"):
        smaller += ["data.eval=0.002"]
    if config.data.train == "chats.jsonl":
        smaller += ["model.chat_template=chatml", "model.add_tokens=[<|im_start|>,<|im_end|>]"]
    if config.task.name == "span_corruption":
        smaller += ["model.add_tokens=['<extra_id_{0..9}>']"]
    summary = isotrain.train([*command_of(name), *smaller]).summary
    assert summary["steps"] == 2
    assert math.isfinite(summary["eval_loss"])
    on = {plugin for plugin, section in config.plugins.items() if section.enabled is True}
    assert on <= set(summary["plugins"])


@pytest.mark.slow
def test_the_plan_fits_the_memory_that_the_recipe_names(name, tmp_path, capsys):
    config, last = config_of(name), compose_stages(command_of(name))[-1].name
    words = [word for word in command_of(name) if not word.startswith("data.")]
    models = {
        "model.name": config.model.name,
        "task.teacher": getattr(config.task, "teacher", None),
    }
    for key in filter(models.get, models):
        (tmp_path / key).mkdir()
        (tmp_path / key / "config.json").write_text(json.dumps(MODELS[models[key]]))
        words.append(f"{key}=./{key}")
    if not config.model.name and config.model.tokenizer != "bytes":  # SmolLM2's has this size.
        words += ["model.tokenizer=bytes", "model.config.vocab_size=49152"]
    needs = re.search(r"(\d+) GB GPU", RECIPES[name].read_text())
    words += (
        [f"cluster.memory_gb={needs[1]}", "--device=cuda"] if needs else ["cluster.memory_gb=8"]
    )
    words += [f"--stage={last}"] if last else []
    assert main(["plan", *words, "--top=0", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] is True, f"{plan['peak_bytes'] / 2**30:.1f} GiB"
