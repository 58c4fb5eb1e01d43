"""Tiny encoders with a WordPiece tokenizer, and texts that it knows."""

import json
import random

import torch
import transformers

WORDS = [a + b for a in "bcdfg" for b in ("a", "e", "i", "o")]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"intermediate_size": 48, "max_position_embeddings": 130, "pad_token_id": 0}
_OWN = {
    "distilbert": {"hidden_dim": 48},
    "modernbert": dict.fromkeys(("bos_token_id", "cls_token_id"), 2)
    | dict.fromkeys(("eos_token_id", "sep_token_id"), 3)
    | {"local_attention": 8, "mlp_dropout": 0.1},
    "llama": {"num_key_value_heads": 2},
}


def save_encoder(folder, model_type="bert", auto="AutoModel", dropout=True):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = [*special, *WORDS, "##s", "##x", "q", ":", "#", ".", "[", "]", "1"]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(vocabulary)})
    if model_type != "bert":
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    settings = _SIZES | _OWN.get(model_type, {}) | {"initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(vocabulary), **settings)
    for key, value in config.to_dict().items():
        if not dropout and "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    getattr(transformers, auto).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def texts(count, seed=0, longest=30):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, longest))) for _ in range(count)]


def save_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def words_for(task, model, data, *more):
    """One step of SGD at the rate 1, so that the weights move by the gradient itself."""
    fixed = "train.steps=1 optimizer=sgd optimizer.lr=1 optimizer.weight_decay=0 train.clip=null"
    fixed += " schedule=constant data.shuffle=false run.tensorboard=false"
    return [
        f"task={task}",
        f"model.name={model}",
        f"data.train={data}",
        *fixed.split(),
        *" ".join(more).split(),
    ]


def rows_of(capsys, *words):
    from support.adapting import command

    return command(capsys, "data", *words)
