"""`verify` shrinks and passes each shipped recipe's architecture, starting from its real size."""

import json
import re

import pytest

from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.compose.library import data_folder
from isotrain.model.tokenizer import byte_tokenizer
from support.images import save_image_chats, save_image_model

_SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"


def decoder(model_type, *sizes, **more):
    return {"model_type": model_type, **dict(zip(_SIZES.split(), sizes, strict=True)), **more}


# So that no test needs the Hub. Only the vocabularies are not the real ones.
MODELS = {
    "openai-community/gpt2": {"model_type": "gpt2"},
    "distilbert/distilbert-base-uncased": {"model_type": "distilbert"},
    "sentence-transformers/all-MiniLM-L6-v2": decoder("bert", 6, 384, 1536, 12, 12),
    "google-t5/t5-small": {"model_type": "t5", "decoder_start_token_id": 0},
    "HuggingFaceTB/SmolLM2-135M-Instruct": decoder(
        "llama", 30, 576, 1536, 9, 3, tie_word_embeddings=True
    ),
    "meta-llama/Meta-Llama-3-8B-Instruct": decoder("llama", 32, 4096, 14336, 32, 8),
    "meta-llama/Llama-3.1-8B-Instruct": decoder("llama", 32, 4096, 14336, 32, 8),
    "meta-llama/Meta-Llama-3-70B-Instruct": decoder("llama", 80, 8192, 28672, 64, 8),
    "Qwen/Qwen3-8B": decoder("qwen3", 36, 4096, 12288, 32, 8, head_dim=128),
    "Qwen/Qwen3-30B-A3B": decoder("qwen3_moe", 48, 2048, 6144, 32, 4, head_dim=128),
    "mistralai/Mistral-7B-Instruct-v0.3": decoder("mistral", 32, 4096, 14336, 32, 8),
}
# Between them, these have every model and kind of layout that the recipes have.
CHECKED = {
    "shakespeare": "ZeRO-0",
    "gpt2": "ZeRO-0",
    "t5-span-corruption": "ZeRO-0",
    "t5-translation": "rows: shortened",
    "smollm2-int8": "lora, int8",
    "qwen3-8b-lora": "lora",
    "qwen3-30b-a3b-qlora": "lora, nf4",
    "mistral-7b": "2 ranks (data 2), ZeRO-3",
    "llama3-8b-lora-dpo": "recompute",
    "classify": "ZeRO-0",
    "embed": "ZeRO-0",
    "distill": "teacher: 106.4M parameters shrink",
    "smolvlm-lora": "lora",
    "llama-1b-pretrain": "2 ranks (data 2), ZeRO-1",
    "llama3-8b-128k": "2 ranks (context 2), ZeRO-3",
    "qwen3-30b-a3b": "4 ranks (expert 2 x pipeline 2)",
    "llama3-70b": "shrink to 4 ranks on 2 hosts (tensor 2 x pipeline 2)",
}


def arguments(recipe, folder):
    config = compose([f"recipe={recipe}"])
    words = [f"recipe={recipe}", "model.tokenizer=bytes", f"data.train={folder / 'rows.jsonl'}"]
    if recipe == "smolvlm-lora":  # Its tower is a tiny one, to fit the processor.
        settings = json.loads((save_image_model(folder, "idefics3") / "config.json").read_text())
        settings["text_config"] |= MODELS["HuggingFaceTB/SmolLM2-135M-Instruct"]
        (folder / "config.json").write_text(json.dumps(settings))
        return [words[0], f"model.name={folder}", f"data.train={save_image_chats(folder)}"]
    if config.task.has_teacher:
        byte_tokenizer().save_pretrained(folder)
        words.append(f"task.teacher={folder}")
    if config.model.name:
        settings = {**MODELS[config.model.name], "vocab_size": 384}
        (folder / "config.json").write_text(json.dumps(settings))
        words.append(f"model.name={folder}")
    texts = [" ".join(map(str, range(n, n + 3 + n * 7 % 40))) for n in range(60)]
    rows = [{"source": text[:-5], "target": text[-9:]} for text in texts]
    if config.task.name == "span_corruption":
        words.append("model.add_tokens=['<extra_id_{0..29}>']")
        rows = [{"text": text} for text in texts]
    elif config.task.name == "classify":
        rows = [{"text": text, "label": len(text) % 3} for text in texts]
    elif config.task.name == "embed":
        words.append("model.pretrained=false")  # It is small enough to run as it is.
        rows = [{"anchor": row["source"] + "?", "positive": row["target"]} for row in rows]
    elif config.task.name == "dpo":
        rows = [
            {"prompt": f"Q{text[:-5]}", "chosen": text[-5:], "rejected": " no"} for text in texts
        ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return words


def test_the_checked_recipes_cover_every_model():
    texts = [path.read_text() for path in (data_folder() / "recipes").rglob("*.yaml")]
    shipped = {name for text in texts for name in re.findall(r"^  name: (\S+/\S+)", text, re.M)}
    assert {compose([f"recipe={name}"]).model.name for name in CHECKED} == {None, *shipped}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", CHECKED)
def test_a_recipe_passes(recipe, tmp_path, capsys):
    status = main(["verify", "--steps=2", "--ranks=2", *arguments(recipe, tmp_path)])
    output = "".join(capsys.readouterr())
    assert status == 0, output
    assert CHECKED[recipe] in output and "dropout: off" not in output
    assert ("parameters shrink to" in output) == (recipe not in ("shakespeare", "embed"))


def test_shrinking_does_not_hide_a_split_that_the_real_model_refuses(tmp_path, capsys):
    """SmolLM2 has 9 heads, and its shrunken copy would have 8."""
    layout = ["cluster.devices=2", "parallel.tensor=2"]
    assert main(["verify", *arguments("smollm2", tmp_path), *layout]) == 2
    assert "parallel.tensor=2" in capsys.readouterr().err
