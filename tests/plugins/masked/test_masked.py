import numpy as np
import pytest
import torch
import transformers

import isotrain
from isotrain import IGNORE
from isotrain.testing import check_layouts
from isotrain_plugins.masked.masking import Masking
from support.adapting import LORA, refusal
from support.encoders import rows_of, save_encoder, save_records, texts, words_for


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"), auto="AutoModelForMaskedLM", dropout=False)


@pytest.fixture
def corpus(tmp_path):
    return save_records(tmp_path / "corpus.jsonl", [{"text": text} for text in texts(12)])


def test_the_masks_are_berts_and_follow_seed_epoch_and_example():
    masking, text = Masking(0.15, 4, 1000, (0, 1, 2, 3, 4), ([2], [3])), np.arange(20_000) % 997 + 3
    row = masking.corrupt(text, 0, 0, 0)
    chosen, whole = row.labels != IGNORE, np.array([2, *text, 3])
    assert chosen.sum() == 3000 and (row.labels[chosen] == whole[chosen]).all()
    assert (row.input_ids[~chosen] == whole[~chosen]).all() and row.labels[chosen].min() > 4
    shown = row.input_ids[chosen]
    assert [(shown == 4).mean(), (shown == whole[chosen]).mean()] == pytest.approx(
        [0.8, 0.1], abs=0.02
    )
    assert shown.min() == 4 and (masking.corrupt(text, 0, 0, 0).input_ids == row.input_ids).all()
    for key in np.eye(3, dtype=int).tolist():
        assert (masking.corrupt(text, *key).labels != row.labels).sum() > 4000
    assert (masking.corrupt(text[5:6], 0, 0, 0).labels != IGNORE).sum() == 1


def test_a_long_text_loses_no_token(base, tmp_path, capsys):
    (file := tmp_path / "book.txt").write_text(text := " ".join(texts(10)))
    rows = rows_of(capsys, *words_for("masked", base, file, "data.seq_len=16"))
    restored = [np.where(np.array(r["labels"]) < 0, r["input_ids"], r["labels"]) for r in rows]
    assert {(ids[0], ids[-1]) for ids in restored} == {(2, 3)} and max(map(len, restored)) == 16
    expected = transformers.AutoTokenizer.from_pretrained(base)(text)["input_ids"][1:-1]
    assert np.concatenate([ids[1:-1] for ids in restored]).tolist() == expected


def test_a_decoder_and_a_chat_are_refused(base, corpus, tmp_path, capsys):
    llama = save_encoder(tmp_path / "llama", "llama")
    assert "AutoModelForMaskedLM" in refusal(capsys, "data", *words_for("masked", llama, corpus))
    pairs = save_records(tmp_path / "pairs.jsonl", [{"prompt": "ba", "completion": "ca"}])
    assert "needs plain text" in refusal(capsys, "data", *words_for("masked", base, pairs))


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["", LORA])
def test_the_loss_is_the_models_own_and_the_export_fills_masks(
    base, corpus, tmp_path, capsys, plugin
):
    words = words_for("masked", base, corpus, "train.global_batch=12 train.micro_batch=5", plugin)
    rows = rows_of(capsys, *words)
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, fill)
        for key, fill in (("input_ids", 0), ("labels", IGNORE))
    )
    model = transformers.AutoModelForMaskedLM.from_pretrained(base)
    (loss := model(ids, (ids != 0).long(), labels=labels).loss).backward()
    run = isotrain.train([*words, f"run.dir={tmp_path}/run"])
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    fill = transformers.pipeline("fill-mask", str(run.dir / "model"))
    assert len(fill("ba [MASK] ca")) == 5
    if not plugin:
        torch.optim.SGD(model.parameters(), 1).step()
        torch.testing.assert_close(fill.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layouts_follow_the_plain_loop_with_dropout(corpus, tmp_path, device):
    base = save_encoder(tmp_path / "base", "distilbert", "AutoModelForMaskedLM")
    layout = "parallel.zero=3" + (" cluster.devices=2" if device == "cpu" else "")
    words = f"task=masked model.name={base} data.train={corpus} data.eval=0.2".split()
    assert check_layouts(*words, layouts=[layout]) == {layout: "matches"}
