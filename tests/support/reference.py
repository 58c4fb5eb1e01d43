"""The plain PyTorch loop that every layout must follow. It imports nothing of Isotrain's."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

LOSS_TOLERANCE, NORM_TOLERANCE, WEIGHT_TOLERANCE = 1e-4, 1e-3, 5e-4


@dataclasses.dataclass(frozen=True)
class Meaning:
    """A run's meaning: rows in file order, at a constant rate, in fp32."""

    model: Path
    data: Path  # JSON Lines of input_ids and labels
    steps: int = 4
    global_batch: int = 7
    optimizer: str = "adamw"
    lr: float = 1e-3
    weight_decay: float = 0.1
    clip: float | None = 0.5

    def overrides(self):
        return [
            f"model.name={self.model}",
            f"data.train={self.data}",
            "data.shuffle=false",
            f"train.steps={self.steps}",
            f"train.global_batch={self.global_batch}",
            f"train.clip={'null' if self.clip is None else self.clip}",
            f"optimizer={self.optimizer}",
            f"optimizer.lr={self.lr}",
            f"optimizer.weight_decay={self.weight_decay}",
            "schedule=constant",
        ]

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Curve:
    losses: list[float]
    norms: list[float]
    tokens: list[int]
    weights: dict[str, torch.Tensor]


def load_model(folder):
    seq2seq = AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    return model


def mean_loss(model, rows):
    """The mean over all labelled tokens, and their count. Rows run alone, with no padding."""
    total, tokens = 0.0, 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        if model.config.is_encoder_decoder:
            logits, targets = model(input_ids=ids, labels=labels).logits[0], labels[0]
        else:
            logits, targets = model(input_ids=ids, use_cache=False).logits[0, :-1], labels[0, 1:]
        total = total + F.cross_entropy(logits, targets, reduction="sum")
        tokens += int((targets != -100).sum())
    return total / max(tokens, 1), tokens


def plain_loop(meaning, prepare=None, reorder=list):
    """`prepare(model)` may change the model first, and `reorder` an epoch's batches."""
    torch.set_num_threads(1)
    model = load_model(meaning.model).train()
    if prepare:
        prepare(model)
    rows = [json.loads(line) for line in meaning.data.read_text().splitlines()]
    size = meaning.global_batch
    batches = reorder([rows[start : start + size] for start in range(0, len(rows), size)])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": meaning.weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    build = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[meaning.optimizer]
    optimizer = build(groups, lr=meaning.lr)
    losses, norms, counts = [], [], []
    for step in range(meaning.steps):
        loss, tokens = mean_loss(model, batches[step % len(batches)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, meaning.clip or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        norms.append(norm.item())
        counts.append(tokens)
    return Curve(losses, norms, counts, model.state_dict())


def read_metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def curve_of(folder):
    """What a run folder recorded and exported."""
    metrics = read_metrics(folder)
    assert [line["step"] for line in metrics] == list(range(1, len(metrics) + 1))
    columns = ([line[key] for line in metrics] for key in ("loss", "grad_norm", "tokens"))
    return Curve(*columns, load_model(Path(folder) / "model").state_dict())


def assert_follows(
    folder, expected, loss=LOSS_TOLERANCE, norm=NORM_TOLERANCE, weights=WEIGHT_TOLERANCE
):
    actual = curve_of(folder)
    assert actual.tokens == expected.tokens
    assert actual.losses == pytest.approx(expected.losses, abs=loss, rel=0)
    assert actual.norms == pytest.approx(expected.norms, rel=norm, abs=0)
    torch.testing.assert_close(actual.weights, expected.weights, atol=weights, rtol=0)


def assert_identical(folder, other):
    assert_follows(folder, curve_of(other), loss=0, norm=0, weights=0)
