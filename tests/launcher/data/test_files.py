"""Files as people save them give the rows of a clean one, or a refusal that names the line."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain import UserError
from isotrain.data.builtin_shapes import BUILTIN_SHAPES
from isotrain.data.files import decoding, json_records, records
from support.corpus import prepared, texts

PAIRS = [
    ("Café, please", "“Voilà” for 3 €"),
    ('Say "hi"; twice', "hi\nhi"),
    ("Sodium", "NA"),
    ("Nothing", "null"),
    ("Agent", "007"),
    ("Price", "1.50"),
]
EXPECTED = [f"{prompt}{completion}<|eos|>" for prompt, completion in PAIRS]
OBJECTS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in OBJECTS)


def table(header=("prompt", "completion"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def read(folder, name, content, **data):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return prepared(path, **data)


SAVINGS = {
    "mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian, no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_format_reads_the_same_however_it_is_saved(tmp_path, saving):
    save = SAVINGS[saving]
    assert texts(read(tmp_path, "a.jsonl", save(LINES + "\n \n")).train) == EXPECTED
    assert texts(read(tmp_path, "a.csv", save(table())).train) == EXPECTED
    assert texts(read(tmp_path, "a.txt", save(LINES)).train) == [LINES + "<|eos|>"]


FORMS = {
    "array.json": json.dumps(OBJECTS, indent=2),
    "lines.json": LINES,
    "array.jsonl": json.dumps(OBJECTS),
    "no-extension": LINES,
    "UPPER.JSONL": LINES,
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "columns.json": json.dumps({key: [o[key] for o in OBJECTS] for key in OBJECTS[0]}),
    "pandas.json": json.dumps({k: dict(enumerate(o[k] for o in OBJECTS)) for k in OBJECTS[0]}),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "commas.jsonl": LINES.replace("}\n", ",},\n"),
    "copied.jsonl": f'```json\n// a " in a comment\n{LINES}```\n',
    "keys.jsonl": LINES.replace('"prompt"', '" Prompt "'),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "quoted.tsv": table(delimiter="\t"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "My prompts, 2024\n,\n" + table(),
    "excel.csv": "sep=;\n" + table(delimiter=";") + ";\n;\n",
    "header.csv": table((" PROMPT", "Completion ")),
    "spaced.csv": "prompt, completion\n"
    + "".join(", ".join('"' + c.replace('"', '""') + '"' for c in row) + "\n" for row in PAIRS),
    "index.csv": table(
        ("", "prompt", "completion", ""), [(n, *p, "") for n, p in enumerate(PAIRS)]
    ),
    "concatenated.csv": table(rows=PAIRS[:2]) + "\n" + table(rows=PAIRS[2:]),
    "copied.csv": f"```csv\n{table()}```\n",
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name):
    assert texts(read(tmp_path, name, FORMS[name]).train) == EXPECTED


def test_parquet_gives_the_same_rows_and_counts_by_row(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    rows = prepared(tmp_path / "a.parquet").train
    assert texts(rows) == EXPECTED
    assert rows.origin(2).endswith("a.parquet, row 3")


def test_a_row_knows_its_line(tmp_path):
    rows = read(tmp_path, "a.csv", "Title\n" + table()).train
    assert [rows.origin(n).rpartition(" ")[2] for n in range(4)] == ["3", "4", "6", "7"]


def test_guesses_are_told(tmp_path):
    content = ("Title\n" + table(delimiter=";")).encode("cp1252")
    notes = "\n".join(read(tmp_path, "a.csv", content).notes)
    for told in ("prompt/completion", "read as cp1252", "semicolons", "header is line 2"):
        assert told in notes


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    content = 'prompt\tcompletion\n"Go," she said\t1\n"open\t2\n"whole"\t3\n'
    expected = ['"Go," she said1<|eos|>', '"open2<|eos|>', '"whole"3<|eos|>']
    assert texts(read(tmp_path, "a.tsv", content).train) == expected


def test_one_column_keeps_its_commas_and_a_cell_its_spaces(tmp_path):
    assert texts(read(tmp_path, "a.csv", "text\na, b; c\n").train) == ["a, b; c<|eos|>"]
    assert texts(read(tmp_path, "b.csv", "prompt,completion\na, b\n").train) == ["a b<|eos|>"]


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("a\nПривет, мир", "cp1251", "cp1251"),  # noqa: RUF001
        ("an English title of some length\nодин, пять, шесть, семь", "cp1251", "cp1251"),  # noqa: RUF001
        ("a\n日本語の文章", "shift_jis", "cp932"),
    ],
)
def test_another_encoding_is_detected_and_named(tmp_path, text, encoding, named):
    data = read(tmp_path, "a.txt", text.encode(encoding))
    assert texts(data.train) == [text + "<|eos|>"]
    assert any(f"it is read as {named}" in note for note in data.notes)


def test_the_user_may_name_an_encoding(tmp_path):
    data = read(tmp_path, "a.txt", "café".encode("mac_roman"), encoding="mac_roman")
    assert texts(data.train) == ["café<|eos|>"]


def test_western_letters_in_a_row_are_still_windows_1252(tmp_path):
    text = "German has äöüß, and “café…” is French.\n" * 9
    assert texts(read(tmp_path, "a.txt", text.encode("cp1252")).train) == [text + "<|eos|>"]


@pytest.mark.parametrize("text", ["£5£5", "éé", "# coding: cp1252\né", "plain words. " * 999 + "→"])
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert decoding.read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_after_many_blocks(tmp_path, encoding):
    text = "plain words\n" * (decoding.BLOCK // 4) + "Un café, s'il vous plaît.\n"
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert decoding.read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_text_that_is_mostly_punctuation_is_read(tmp_path, encoding):
    text = "# Café\n" + "x=a[i]*(b+c)/{d}|~e;$f<=%g&&!h\n" * 50
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert decoding.read_text(tmp_path / "a.txt") == text


def test_a_bad_byte_far_into_a_file_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("日本\n".encode() * decoding.BLOCK + b"\xe6\x97")
    with pytest.raises(UserError, match=rf"a\.txt, line {decoding.BLOCK + 1}: 0xe697 is not valid"):
        decoding.read_text(tmp_path / "a.txt")


GOOD = '{"text": "a"}\n'
BROKEN = [
    ("a.jsonl", GOOD + '{"text": "b"\n' + GOOD, "line 2: .*not valid JSON"),
    ("a.jsonl", GOOD + '{"text": "b', "line 2: .*unterminated string"),
    ("a.json", f"[{GOOD},{GOOD}", "line 3: .*cut short"),
    ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', 'line 2: the key "text" appears twice'),
    ("a.jsonl", GOOD + '{"text": "a", "Text": "b"}', "line 2: .*same column"),
    ("a.jsonl", GOOD + '{"txt": "a"}', 'line 2: this record has no "text"'),
    ("a.jsonl", GOOD + '{"text": ["a"]}', 'line 2: "text" must be text'),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 2: .*half of a character"),
    ("a.json", '[{"text": "a"}, {"text": []}]', "line 1, record 2: "),
    ("a.jsonl", GOOD + "7", "line 2: a record must be an object"),
    ("a.jsonl", '{"text":' + "[" * 100_000, "line 1: .*nested too deeply"),
    ("a.jsonl", '{"prompt": "a", "completion": null}', 'line 1: "completion" has no value'),
    ("a.jsonl", '{"q": "a", "a": "b"}', r'line 1: its columns \("q", "a"\).*data\.columns'),
    ("a.csv", "q;a\n1;2\n", r'its columns \("q", "a"\).*data\.columns'),
    ("a.csv", "prompt,completion\na,b\nc,d,e\n", "line 3: .*more cells"),
    ("a.csv", "prompt,completion\na,b\nc\n", 'line 3: "completion" has no value'),
    ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a quote never closes"),
    ("a.csv", 'prompt,completion\n"a" b,c\n', "line 2: text follows a closing quote"),
    ("a.csv", "text,Text\na,b\n", "line 1: two columns are named"),
    ("a.csv", "prompt,completion\n", "holds no examples"),
    ("a.txt", "", "holds no examples"),
    ("a.txt", "é\n".encode() * 3 + b"\xe9 \n", "line 4: 0xe9 is not valid utf-8"),
    ("a.txt", "a\nb".encode("utf-16")[:-1], "line 2: .*not valid utf-16"),
    ("a.txt", bytes(range(256)) * 16, "not text"),
    ("a.txt", bytes(4096), "these bytes are not text"),
    ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "cut short"),
    ("a.parquet", "PAR1 and no more", "cannot read it as Parquet"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_refused_with_its_name_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as refusal:
        read(tmp_path, name, content)
    assert name in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", GOOD + '{"text": "'), ("a.csv", 'text\n"'), ("b.csv", "text\n")]
)
def test_a_record_past_the_limit_is_refused(tmp_path, name, start):
    line = "x" * 999 + ("\n" if name == "a.csv" else "x")
    with pytest.raises(UserError, match=r"line 2: .*limit of 32,000,000 characters"):
        read(tmp_path, name, start + line * (records.MAX_RECORD // 1000 + 3000))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\,}]/\n é'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, min_size=2, max_size=5), st.integers(1, 40), st.booleans())
def test_json_reads_the_same_wherever_its_blocks_end(values, block, array):
    objects = [{"value": value} for value in values]
    # Each record ends in a comma, whose repair must leave the strings alone.
    parts = [json.dumps(record)[:-1] + ",}" for record in objects]
    text = "[" + ",\n".join(parts) + "]" if array else "\n".join(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "BLOCK", block)
        found = list(json_records.json_records(io.StringIO(text), "a.json", any))
    assert found == list(enumerate(objects, 1))


KEYS = st.sampled_from(
    ["role", "from", "content", "value", "type", "text", "tool_calls", "function", "name", "weight"]
)
ODD = st.recursive(
    st.sampled_from(
        [None, True, 1, -1, 1.5, 1e999, "", "user", "assistant", "text", "[", "\ud800"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
MESSAGES = st.lists(
    st.builds(
        lambda role, odd: {"role": role, "content": "a", **odd},
        st.sampled_from(["user", "assistant", "tool", "function_call"]),
        st.dictionaries(KEYS, ODD, max_size=2),
    ),
    max_size=3,
)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.sampled_from(BUILTIN_SHAPES), st.data())
def test_an_odd_record_is_trained_or_refused_with_its_file(tmp_path_factory, shape, data):
    values = MESSAGES | ODD
    record = {name: data.draw(values) for name in shape.columns}
    record |= data.draw(st.fixed_dictionaries({}, optional=dict.fromkeys(shape.optional, values)))
    path = tmp_path_factory.getbasetemp() / "odd.jsonl"
    path.write_text(json.dumps(record) + "\n" + json.dumps(record))
    try:
        assert len(prepared(path, "qwen3").train) == 2
    except UserError as error:
        assert "odd.jsonl" in str(error)
