"""Plain text is cut into rows with nothing dropped or changed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from isotrain.config.sections.model import ModelConfig
from isotrain.data.encoding import documents
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.model.tokenizer import load_tokenizer
from support.corpus import PROSE, all_rows, prepared, save_records, texts, tokenizer_of


def tokens_of(blocks, tokenizer):
    document = documents.Document(blocks, 0, None)
    passages = documents.tokenize_documents([document], Vocabulary(tokenizer, [], False))
    return np.concatenate([passage.ids for passage in passages]).tolist()


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(documents, "WINDOW", 700)
    monkeypatch.setattr(documents, "OVERLAP", 256)


@pytest.mark.parametrize("kind", ["bytes", "gpt", "llama", "t5"])
def test_windows_give_the_tokens_of_the_whole_text(small_windows, kind):
    tokenizer = tokenizer_of(kind)
    text = PROSE + "né 😀 " * 500
    whole = tokenizer(text, add_special_tokens=False)["input_ids"]
    assert tokens_of([text[:999], text[999:]], tokenizer) == whole


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"])
def test_windows_give_the_tokens_of_the_whole_text_for_real_tokenizers(small_windows, name):
    tokenizer = load_tokenizer(ModelConfig(name=name))
    whole = tokenizer(PROSE, add_special_tokens=False, verbose=False)["input_ids"]
    assert tokens_of([PROSE], tokenizer) == whole


RUNS = st.tuples(st.sampled_from([" ", "\n", "-", "=", "the ", "😀", "</s>"]), st.integers(1, 900))


@settings(max_examples=40)
@given(st.lists(RUNS, min_size=1, max_size=5))
def test_long_runs_lose_and_repeat_nothing(runs):
    text, tokenizer = "".join(letter * count for letter, count in runs), tokenizer_of("gpt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "WINDOW", 301)
        patch.setattr(documents, "OVERLAP", 128)
        ids = tokens_of([text], tokenizer)
    assert tokenizer.decode(ids) == text and tokenizer.eos_token_id not in ids


def test_a_long_text_is_read_only_a_little_ahead():
    blocks = iter(["word " * 20_000] * 1000)
    vocabulary = Vocabulary(tokenizer_of("bytes"), [], False)
    next(documents.tokenize_documents([documents.Document(blocks, 0, None)], vocabulary))
    assert len(list(blocks)) > 990


def test_a_file_is_one_document_cut_into_full_rows(tmp_path, small_windows):
    text = "e\u0301\u00a0\ttab  \n\n\n" + PROSE[:5000]
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    data = prepared(tmp_path / "a.txt", seq_len=64)
    rows = all_rows(data.train)
    assert np.concatenate([row.input_ids for row in rows]).tolist() == [*text.encode(), 258]
    assert {len(row.input_ids) for row in rows[:-1]} == {64}
    assert data.train.targets(np.arange(3)).tolist() == [63] * 3
    for index in range(len(rows)):
        line = text.encode().count(b"\n", 0, 64 * index) + 1
        assert data.train.origin(index).endswith(f"a.txt, line {line}")


def test_each_text_record_has_its_own_bos_and_eos(tmp_path):
    records = [{"text": text} for text in (PROSE[:300], "", "b")]
    data = prepared(save_records(tmp_path / "a.jsonl", records), "llama", seq_len=32)
    rows = [row.input_ids.tolist() for row in all_rows(data.train)]
    encode = tokenizer_of("llama").encode
    assert np.concatenate(rows[:-1]).tolist() == [*encode(PROSE[:300]), 2]
    assert rows[-1] == [*encode("b"), 2]
    assert data.counts["train"]["empty_documents"] == 1


def test_text_that_is_already_formatted_gets_no_second_bos_or_eos(tmp_path):
    path = save_records(tmp_path / "a.jsonl", [{"text": "<s>a</s>"}])
    assert texts(prepared(path, "llama", parse_special_tokens=True).train, "llama") == ["<s>a</s>"]
    data = prepared(path, "llama")
    ids = data.train.row(0).input_ids.tolist()
    assert (ids.count(1), ids.count(2), data.counts["train"]["typed_control_tokens"]) == (1, 1, 2)


def test_a_tokenizer_written_in_python(tmp_path, small_windows):
    (tmp_path / "a.txt").write_text(PROSE[:3000], encoding="utf-8")
    tokenizer = ByT5Tokenizer()
    rows = all_rows(prepared(tmp_path / "a.txt", tokenizer).train)
    assert np.concatenate([row.input_ids for row in rows]).tolist() == tokenizer.encode(
        PROSE[:3000]
    )
