import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from isotrain import UserError
from isotrain.config.sections.model import ModelConfig
from isotrain.model.tokenizer import CHATML, load_tokenizer
from support.corpus import FAMILIES, tokenizer_of


@pytest.mark.slow
@given(st.text())
def test_the_byte_tokenizer_gives_a_token_per_byte(text):
    tokenizer = tokenizer_of("bytes")
    ids = tokenizer(text, split_special_tokens=True)["input_ids"]
    assert ids == list(text.encode()) and tokenizer.decode(ids) == text


def test_added_tokens_and_the_template_survive_saving(tmp_path):
    added = ["<|im_start|>", "<|im_end|>", "<n{0..2}>"]
    load_tokenizer(ModelConfig(add_tokens=added, chat_template="chatml")).save_pretrained(tmp_path)
    plain = AutoTokenizer.from_pretrained(tmp_path)
    assert plain("a <n2><|im_end|>")["input_ids"] == [97, 32, 263, 260]
    assert (plain.pad_token_id, plain.bos_token_id, plain.eos_token_id) == (256, 257, 258)
    assert plain.chat_template == CHATML
    assert len(load_tokenizer(ModelConfig(name=str(tmp_path), add_tokens=added))) == 264


def test_a_template_comes_from_a_file_or_another_model(tmp_path):
    tokenizer_of("gemma").save_pretrained(tmp_path / "gemma")
    template = FAMILIES["gemma"][1]
    (tmp_path / "a.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    for source in (tmp_path / "gemma", tmp_path / "a.jinja", template):
        assert load_tokenizer(ModelConfig(chat_template=str(source))).chat_template == template


def test_a_folder_without_a_tokenizer_gives_none(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert load_tokenizer(ModelConfig(name=str(tmp_path))) is None
    assert len(load_tokenizer(ModelConfig(name=str(tmp_path), tokenizer="bytes"))) == 259


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "empty", "add_tokens": ["<a>"]}, "needs a tokenizer"),
        ({"tokenizer": "empty"}, "holds no tokenizer files"),
        ({"tokenizer": "./missing"}, "no such folder"),
        ({"tokenizer": "broken/tokenizer.json"}, "Give the folder"),
        ({"tokenizer": "broken"}, "Cannot load a tokenizer from model.tokenizer=broken"),
        ({"add_tokens": [" "]}, "empty token"),
        ({"chat_template": "missing.jinja"}, "no such file"),
        ({"chat_template": "broken/tokenizer.json"}, "not a Jinja template"),
        ({"chat_template": "chatml"}, r'add_tokens=\["<\|im_start\|>","<\|im_end\|>"\]'),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    for folder in ("empty", "broken"):
        (tmp_path / folder).mkdir()
    (tmp_path / "broken/tokenizer.json").write_text("{")
    with pytest.raises(UserError, match=message):
        load_tokenizer(ModelConfig(**options))
