"""`data.prompt_format`, `data.input_separator` and `data.drop_long`."""

import json

import pytest

from isotrain.cli.main import main
from support.tiny import save_rows

ROWS = [
    {"instruction": "Add", "input": "1 {input}", "output": "2"},
    {"instruction": "Sky?", "input": "", "output": "blue"},
]
FORMATS = "data.prompt_format=['Q {instruction} ({input}) A ','Q {instruction} A ']"
CHAT = ("model.chat_template=chatml", 'model.add_tokens=["<|im_start|>","<|im_end|>"]')


@pytest.fixture
def prepared(tmp_path, capsys):
    """Each row's unlabelled and labelled text, without special tokens; or the refusal."""

    def run(*words, rows=ROWS):
        data = f"data.train={save_rows(tmp_path / 'rows.jsonl', rows)}"
        status = main(["data", "--json", data, "data.eval=null", "data.shuffle=false", *words])
        printed = capsys.readouterr()
        return printed.err if status else list(map(sides, printed.out.splitlines()))

    def sides(line):
        row = json.loads(line)
        pairs = list(zip(row["input_ids"], row["labels"], strict=True))
        return tuple(
            bytes(id_ for id_, label in pairs if id_ < 256 and (label >= 0) == trained).decode()
            for trained in (False, True)
        )

    return run


@pytest.mark.parametrize("template", [(), CHAT], ids=["base", "chat"])
def test_the_first_format_that_a_record_fills_is_its_prompt(prepared, template):
    assert prepared(FORMATS, *template) == [("Q Add (1 {input}) A ", "2"), ("Q Sky? A ", "blue")]


def test_the_separator_is_part_of_the_caches_key(prepared):
    assert "Add\n\n1" in prepared(*CHAT)[0][0]
    assert "Add: 1" in prepared(*CHAT, "data.input_separator=': '")[0][0]


def test_a_long_record_is_dropped_and_one_that_just_fits_is_kept(prepared):
    length = len("Q Sky? A blue") + 1
    assert len(prepared(FORMATS, f"data.seq_len={length}")) == 2
    words = (FORMATS, "data.drop_long=true")
    assert prepared(*words, f"data.seq_len={length}") == [("Q Sky? A ", "blue")]
    assert "Every record" in prepared(*words, f"data.seq_len={length - 1}")


def test_what_would_have_no_effect_is_refused(prepared):
    assert "needs {instruction}" in prepared("data.prompt_format=[Q]")
    assert "data.prompt_format has no effect" in prepared(FORMATS, rows=[{"text": "abc"}])
    assert "data.input_separator has no effect" in prepared("data.input_separator=-")
