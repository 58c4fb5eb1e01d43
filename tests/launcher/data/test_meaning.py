"""A file means what it says, or is refused."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain import UserError
from isotrain.data.files.records import MAX_NUMBERS
from support.corpus import chat, prepared, save_records, texts

PAIR = {"prompt": "a", "completion": "b"}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def test_a_stray_quote_does_not_join_whole_rows(tmp_path):
    data = prepared(write(tmp_path / "a.tsv", 'prompt\tcompletion\n"a\t1\nb\t2\nc"\t3\nd\t4\n'))
    assert texts(data.train) == ['"a1<|eos|>', "b2<|eos|>", 'c"3<|eos|>', "d4<|eos|>"]
    assert any("quotes are read as text" in note for note in data.notes)
    quoted = prepared(write(tmp_path / "b.tsv", 'prompt\tcompletion\n"a\nb"\t1\n'))
    assert texts(quoted.train) == ["a\nb1<|eos|>"]


def test_a_row_that_holds_the_word_text_is_no_header(tmp_path):
    path = write(tmp_path / "a.csv", "id,kind,body\n1,code,x\n2,text,y\n3,text,z\n")
    with pytest.raises(UserError, match=r'columns \("id", "kind", "body"\) fit no'):
        prepared(path)
    assert len(prepared(path, columns={"text": "body"}).train) == 3
    for title in ("An export, of May", "An export,,", "# a, b"):
        titled = write(tmp_path / "b.csv", f"{title}\nprompt,completion\na,b\n")
        assert texts(prepared(titled).train) == ["ab<|eos|>"]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (["wiki.train.txt"], ["wiki.valid.txt", "wiki.test.txt"]),
        (["train/0.txt"], ["dev/0.txt"]),
        (["notes.txt"], ["test.txt"]),
        (["contest.txt", "dev-guide.txt", "interval.txt"], []),
    ],
)
def test_a_folders_test_files_are_not_trained_on(tmp_path, trained, held_out):
    for name in trained + held_out:
        write(tmp_path / "test" / name, name)
    data = prepared(tmp_path / "test")
    assert texts(data.train) == [f"{name}<|eos|>" for name in trained]
    assert any("held out by its name" in note for note in data.notes) == bool(held_out)


@pytest.mark.parametrize(
    ("record", "column", "harmless", "harmful"),
    [
        (PAIR, "label", True, False),
        ({"messages": chat("a", "b")}, "kto_tag", "true", "False"),
        ({"messages": chat("<image>a", "b")}, "images", [], ["cat.png"]),
        ({"input_ids": [1, 2]}, "completion_mask", [1, 1], [0, 1]),
        ({"input_ids": [1, 2]}, "position_ids", [0, 1], [0, 0]),
        ({"source": "a", "target": "b"}, "system", "", "Be kind"),
        (PAIR, "weight", 1, 0.5),
    ],
)
def test_a_column_that_changes_a_records_meaning_is_refused_at_that_record(
    tmp_path, record, column, harmless, harmful
):
    records = [record, record | {column: harmless}, record | {column: harmful}]
    path = save_records(tmp_path / "a.jsonl", records)
    with pytest.raises(UserError, match=rf'line 3: "{column}" .*ignore_columns=\[{column}\]'):
        prepared(path, "chatml")
    assert len(prepared(path, "chatml", ignore_columns=[column]).train) == 3


def test_a_mask_may_go_unread_only_where_the_record_has_labels(tmp_path):
    record = {"input_ids": [1, 2], "completion_mask": [0, 1]}
    path = save_records(tmp_path / "a.jsonl", [record | {"Labels": [-100, 2]}])
    assert prepared(path).train.row(0).labels.tolist() == [-100, 2]
    with pytest.raises(UserError, match='"completion_mask" says which tokens to train'):
        prepared(save_records(path, [record | {"labels": None}]))


def test_a_system_message_is_read_unless_it_is_to_be_ignored(tmp_path):
    path = save_records(tmp_path / "a.jsonl", [{"system": "s", "prompt": "a", "completion": "b"}])
    assert texts(prepared(path).train) == ["s\n\nab<|eos|>"]
    assert texts(prepared(path, ignore_columns=["system"]).train) == ["ab<|eos|>"]
    with pytest.raises(UserError, match="Did you mean images"):
        prepared(path, ignore_columns=["imags"])


@pytest.mark.slow
@pytest.mark.parametrize("number", ["1", "1.5"])
def test_a_record_of_millions_of_numbers_is_refused(tmp_path, number):
    numbers = ",".join([number] * (MAX_NUMBERS + 1))
    with pytest.raises(UserError, match=r"line 1: .* more than 2,000,000 numbers"):
        prepared(write(tmp_path / "a.jsonl", f'{{"input_ids": [{numbers}]}}'))


WORDS = ["text", "prompt", "completion", "messages", "role", "content", "user", "assistant", "tool"]
WORDS += ["tool_calls", "function", "name", "arguments", "type", "thinking", "input_ids", "tools"]
WORDS += ["functions", "documents", "chat_template_kwargs", "label", "images", "reasoning_content"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from([*WORDS, "", "{}", "[1", 1.5]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4)
    ),
    max_leaves=8,
)
MESSAGES = st.builds(
    dict.__or__,
    st.fixed_dictionaries({"role": st.sampled_from(WORDS[6:9]), "content": st.just("x") | VALUES}),
    st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=2),
)
FRAGMENTS = [*WORDS[:3], *'{}[],:;|"\\\t\r\n 1#', '"text"', '"prompt":']
FRAGMENTS += ["//", "```", "\0", "\ufeff"]


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(MESSAGES, max_size=3), st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=1))
def test_any_chat_is_read_or_refused(tmp_path_factory, messages, columns):
    record = {"messages": [*messages, *chat("a", "b")], **columns}
    path = write(tmp_path_factory.mktemp("chat") / "a.jsonl", json.dumps(record))
    with contextlib.suppress(UserError):
        assert len(prepared(path, "qwen3").train) > 0


@settings(max_examples=60)
@given(st.sampled_from(["csv", "tsv", "json"]), st.lists(st.sampled_from(FRAGMENTS), max_size=25))
def test_any_file_is_read_or_refused(tmp_path_factory, suffix, fragments):
    path = write(tmp_path_factory.mktemp("file") / f"a.{suffix}", "".join(fragments))
    with contextlib.suppress(UserError):
        assert len(prepared(path).train) > 0
