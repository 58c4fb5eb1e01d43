"""Tiny image-text models with their processors, and chats about drawn pictures."""

import io
import json

import numpy as np
import torch
import transformers as hf
from PIL import Image

from isotrain.model.tokenizer import byte_tokenizer
from support.corpus import save_records

FAMILIES = ("gemma3", "qwen3_5", "idefics3")

_TEXT = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 256}
_TEXT |= {"bos_token_id": 257, "eos_token_id": 258, "initializer_range": 0.2}
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "image_size": 16}
_TOWER |= {"num_attention_heads": 2, "patch_size": 4}
_TEMPLATE = (
    "{% for m in messages %}<|bos|>{{ m.role[0] }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}<|eos|>{% endfor %}{% if add_generation_prompt %}<|bos|>a:{% endif %}"
)


def _gemma3():
    tokens = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    config = {"text_config": _TEXT | {"sliding_window": 8}, "vision_config": dict(_TOWER)}
    config |= {"mm_tokens_per_image": 4, "image_token_index": 259}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
    return tokens, "<boi>", config, images, {"image_seq_length": 4}


def _qwen3_5():
    tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
    text = _TEXT | {"layer_types": ["full_attention"] * 2}
    text["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 16}
    config = {"text_config": text, "vision_config": tower}
    config |= {f"{name}_id": 259 + number for number, name in enumerate(tokens)}
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
    images["size"] = {"shortest_edge": 64, "longest_edge": 1024}
    return tokens, "<|vision_start|><|image_pad|><|vision_end|>", config, images, {}


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    names = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles]
    config = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": dict(_TOWER)}
    config |= {"image_token_id": 259, "pad_token_id": 256}
    images = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
    images["max_image_size"] = {"longest_edge": 16}
    return names, "<image>", config, images, {"image_seq_len": 4}


def save_image_model(folder, family):
    parts = {"gemma3": _gemma3, "qwen3_5": _qwen3_5, "idefics3": _idefics3}[family]()
    tokens, placeholder, settings, images, processor = parts
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():  # Gemma's projector starts at 0, and would pass nothing.
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer, named = byte_tokenizer(), isinstance(tokens, dict)
    tokenizer.add_tokens(list(tokens.values() if named else tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)
    files = {"preprocessor_config": images, "processor_config": processor}
    files["chat_template"] = {"chat_template": _TEMPLATE.replace("IMAGE", placeholder)}
    stored = json.loads((folder / "tokenizer_config.json").read_text())
    files["tokenizer_config"] = stored | (tokens if named else {})
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def picture(seed, size=None, format="PNG"):
    """The bytes of a file. Sizes vary, and so do the numbers of tokens."""
    width, height = size or (16 + 8 * (seed % 3), 8 + 8 * (seed % 4))
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), format)
    return content.getvalue()


def save_pictures(folder, *seeds):
    for seed in seeds:
        (folder / f"{seed}.png").write_bytes(picture(seed))
    return [f"{seed}.png" for seed in seeds]


def exchange(question, answer="yes"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def save_image_chats(folder, counts=(1, 0, 0, 0, 2, 1, 0, 1, 1, 0, 0, 2), pairs=False):
    """In steps of two rows, the first has one image, and the second has none."""
    rows = []
    for number, count in enumerate(counts):
        images = save_pictures(folder, *range(2 * number, 2 * number + count))
        messages = exchange("q" * (number % 5 + 1) + "<image>?" * count, str(7**number))
        sides = {"prompt": messages[:1], "chosen": messages[1:], "rejected": "no"}
        rows.append({**(sides if pairs else {"messages": messages}), "images": images})
    return save_records(folder / ("pairs.jsonl" if pairs else "chats.jsonl"), rows)
