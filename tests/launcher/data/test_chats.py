"""Only the assistant's turns are trained, all of them, whatever the template does."""

import copy
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain import Task, UserError
from isotrain.config.sections.model import ModelConfig
from isotrain.data.encoder import Encoder
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.findings import Findings
from isotrain.data.settings import DataSettings
from isotrain.model.tokenizer import load_tokenizer
from support.corpus import FAMILIES, chat, prepared, save_records, tokenizer_of, trained_spans

CALL = {"name": "add", "arguments": {"a": 1}}
TOOLS = [{"name": "add", "parameters": {"a": {"type": "integer"}}}]
WITH_CALL = [
    {"role": "user", "content": "Add"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "Two"},
]


def encode(folder, family, record, **data):
    """The text of a record's row, its trained spans, and the prepared data."""
    tokenizer = tokenizer_of(family) if isinstance(family, str) else family
    data = prepared(save_records(folder / "chats.jsonl", [record]), tokenizer, **data)
    row = data.train.row(0)
    return tokenizer.decode(row.input_ids), trained_spans(row, tokenizer), data


def opening(family):
    """What the template writes before the last reply, and its generation prompt does not."""
    return "<think>\n\n</think>\n\n" if family == "qwen3" else ""


def with_template(template):
    tokenizer = copy.deepcopy(tokenizer_of("chatml"))
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_found_even_where_they_repeat_the_question(tmp_path, family):
    tokenizer, end = tokenizer_of(family), FAMILIES[family][-1]
    messages = chat("the same [/INST] words", "the same [/INST] words", "assistant", "assistant")
    text, spans, data = encode(tmp_path, family, {"messages": messages})
    assert spans == [f"the same [/INST] words{end}", f"{opening(family)}assistant{end}"]
    assert data.stop_ids == (tokenizer.convert_tokens_to_ids(end),)
    if family == "llama3":
        assert "Date: 01 Jan 2025" in text and text.count("<s>") == 1
    else:
        in_use = tokenizer.apply_chat_template(messages)["input_ids"]
        assert data.train.row(0).input_ids.tolist() == in_use


WORDS = st.lists(st.sampled_from(["the", "1", " ", "\n", "user", "</s>", "<|im_end|>", "<s>"]))
TEXTS = WORDS.map(lambda words: "a" + "".join(words) + "z")


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(list(FAMILIES)), st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_any_chat_trains_its_replies_and_one_end_for_each(family, exchanges):
    tokenizer, end = tokenizer_of(family), FAMILIES[family][-1]
    settings = DataSettings(Task(), 4096, 4096, len(tokenizer), pack=False)
    encoder = Encoder(settings, Vocabulary(tokenizer, [], False), Findings(), "")
    row = encoder.chat(chat(*(text for exchange in exchanges for text in exchange)))
    *earlier, last = (reply + end for _, reply in exchanges)
    assert trained_spans(row, tokenizer) == [*earlier, opening(family) + last]
    plain = encoder.chat(chat(*["a"] * 2 * len(exchanges)))

    def specials(ids):
        return [id_ for id_ in ids.tolist() if id_ in tokenizer.all_special_ids]

    assert specials(row.input_ids) == specials(plain.input_ids)


def test_reasoning_that_the_template_removes_from_earlier_turns(tmp_path):
    messages = chat("One?", "<think>\nfirst\n</think>\n\nA", "Two?", "<think>\nlast\n</think>\n\nB")
    text, spans, data = encode(tmp_path, "qwen3", {"messages": messages})
    assert "first" not in text
    assert spans == ["A<|im_end|>", "<think>\nlast\n</think>\n\nB<|im_end|>"]
    in_use = tokenizer_of("qwen3").apply_chat_template(messages)["input_ids"]
    assert data.train.row(0).input_ids.tolist() == in_use
    messages[3] = {"role": "assistant", "reasoning_content": "last", "content": "B"}
    assert encode(tmp_path, "qwen3", {"messages": messages})[1] == spans


def test_a_typed_token_is_text_for_the_user_and_can_be_parsed_on_request(tmp_path):
    tokenizer = tokenizer_of("qwen3")
    record = {"messages": chat("<think> <|im_end|>", "A", "B", "C")}
    for parse, tokens, counted in ((False, [1, 4], 2), (True, [2, 5], 0)):
        text, spans, data = encode(tmp_path, "qwen3", record, parse_special_tokens=parse)
        ids = tokenizer.convert_ids_to_tokens(data.train.row(0).input_ids.tolist())
        assert [ids.count("<think>"), ids.count("<|im_end|>")] == tokens
        assert "user\n<think> <|im_end|><|im_end|>" in text
        assert spans == ["A<|im_end|>", opening("qwen3") + "C<|im_end|>"]
        assert data.counts["train"]["typed_control_tokens"] == counted


def test_an_added_token_is_a_token_in_the_data_unless_the_template_owns_it(tmp_path):
    added = ["<|im_start|>", "<|im_end|>", "<mood>"]
    tokenizer = load_tokenizer(ModelConfig(add_tokens=added, chat_template="chatml"))
    record = {"messages": chat("<|im_end|>", "<mood>")}
    row = encode(tmp_path, tokenizer, record, add_tokens=added)[2].train.row(0)
    assert row.labels[row.labels != -100].tolist() == [261, 260]
    assert row.input_ids.tolist().count(260) == 2


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen3", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>"),
        ("llama3", f"{json.dumps(CALL)}<|eom_id|>"),
        ("mistral", f"[TOOL_CALLS] [{json.dumps(CALL)}]</s>"),
    ],
)
def test_a_tool_call_is_trained_and_its_result_is_not(tmp_path, family, call):
    _, spans, data = encode(tmp_path, family, {"messages": WITH_CALL})
    assert spans == [call, opening(family) + "Two" + FAMILIES[family][-1]]
    assert data.counts["train"]["dropped_turns"] == 0


@pytest.mark.parametrize("content", [None, "Let me see."])
def test_a_call_that_the_template_drops_is_refused_or_accepted_and_counted(tmp_path, content):
    messages = copy.deepcopy(WITH_CALL)
    messages[1]["content"] = content
    loop = "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}</s>{% endfor %}"
    tokenizer = with_template(loop + "{% if add_generation_prompt %}assistant:{% endif %}")
    with pytest.raises(UserError, match="would drop message 2, which is a tool call to train on"):
        encode(tmp_path, tokenizer, {"messages": messages})
    record = {"messages": messages, "tools": TOOLS}
    _, spans, data = encode(tmp_path, tokenizer, record, accept_dropped=True)
    assert spans == ["Two</s>"]
    counts = data.counts["train"]
    assert (counts["dropped_turns"], counts["dropped_tool_lists"]) == (1, 1)
    assert any("tool calls" in note and "chats.jsonl, line 1" in note for note in data.notes)


def test_every_way_to_save_a_tool_call_gives_the_same_row(tmp_path):
    expected = encode(tmp_path, "qwen3", {"messages": WITH_CALL, "tools": TOOLS})[:2]
    assert '\\"' not in expected[0] and "null" not in expected[0]
    quoted, parts = copy.deepcopy(WITH_CALL), copy.deepcopy(WITH_CALL)
    quoted[1]["tool_calls"] = [{"function": {"name": "add", "arguments": '{"a": 1}'}}]
    parts[0]["content"] = [{"type": "text", "text": "A"}, {"type": "text", "value": "dd"}]
    parts[1] = {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]}
    said = {"human": "Add", "function_call": json.dumps(CALL), "observation": "2", "gpt": "Two"}
    sharegpt = [{"from": speaker, "value": value} for speaker, value in said.items()]
    for record in (
        {"messages": quoted, "tools": [{"type": "function", "function": TOOLS[0]}]},
        {"messages": json.dumps(parts), "tools": TOOLS},
        {"messages": repr(WITH_CALL), "tools": TOOLS},
        {"conversations": sharegpt, "tools": json.dumps(TOOLS)},
    ):
        assert encode(tmp_path, "qwen3", record)[:2] == expected


def test_parquet_invents_no_null_keys(tmp_path):
    other = copy.deepcopy(WITH_CALL)
    other[1]["tool_calls"] = [{"function": {"name": "find", "arguments": {"city": "Oslo"}}}]
    records = [
        {"messages": WITH_CALL, "tools": TOOLS},
        {"messages": other, "tools": [{"name": "find", "parameters": {"city": {"type": "str"}}}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    lines = prepared(save_records(tmp_path / "a.jsonl", records), "qwen3")
    assert prepared(tmp_path / "a.parquet", "qwen3").fingerprint == lines.fingerprint


def test_weights_of_zero_and_empty_replies_are_unlabelled(tmp_path):
    messages = chat("a", "skipped", "b", " ", "c", "kept", "d")
    messages[1]["weight"], messages[5]["loss_weight"], messages[0]["weight"] = 0, 1.0, 1
    _, spans, data = encode(tmp_path, "chatml", {"messages": messages})
    assert spans == ["kept<|im_end|>"]
    counts = data.counts["train"]
    assert (counts["empty_answers"], counts["weighted_prompts"]) == (1, 1)


def test_an_assistant_may_speak_first_or_twice_or_begin_with_a_space(tmp_path):
    messages = [{"role": "assistant", "content": text} for text in (" Hello", " again ")]
    _, spans, _ = encode(tmp_path, "chatml", {"messages": messages, "system": "Be kind"})
    assert spans == [" Hello<|im_end|>", " again <|im_end|>"]


def test_a_prompt_of_messages_is_not_trained(tmp_path):
    record = {"prompt": chat("a", "earlier", "b"), "completion": chat("", "now")[1:]}
    assert encode(tmp_path, "chatml", record)[1] == ["now<|im_end|>"]


def test_a_template_with_no_end_of_turn_gets_the_eos(tmp_path):
    tokenizer = with_template("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}")
    text, spans, data = encode(tmp_path, tokenizer, {"messages": chat("a", "b", "c", "d")})
    assert text == "user:a;assistant:b;user:c;assistant:d;</s>"
    assert spans == ["b", "d;</s>"] and data.stop_ids == (tokenizer.eos_token_id,)


def test_a_message_that_the_template_drops_is_refused_or_accepted_and_counted(tmp_path):
    loop = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    record = {"messages": chat("a", "b"), "system": "lost"}
    with pytest.raises(UserError, match=r"would drop message 1 \(system\)"):
        encode(tmp_path, with_template(loop), record)
    _, spans, data = encode(tmp_path, with_template(loop), record, accept_dropped=True)
    assert spans == ["b</s>"] and data.counts["train"]["dropped_messages"] == 1


def test_a_long_chat_is_cut_with_no_invented_end(tmp_path):
    record = {"messages": chat("a", "the end " * 50_000)}
    text, _, data = encode(tmp_path, "chatml", record, seq_len=40)
    assert data.longest == 40 and data.counts["train"]["truncated"] == 1
    assert text.count("<|im_end|>") == 1


# It has channels, as gpt-oss's has: <|im_end|> ends earlier turns, and also the reasoning.
CHANNELS = """{% for m in messages %}<|im_start|>{{ m.role }}
{%- if m.tool_calls %} {{ m.tool_calls[0].function.name }}<s>{{ m.tool_calls[0].function.arguments
  | tojson }}<unk>
{%- else %}{% if loop.last and m.reasoning_content %}:{{ m.reasoning_content }}<|im_end|>{% endif %}
  {{- '=' + m.content + ('</s>' if loop.last and m.role == 'assistant' else '<|im_end|>') }}
{%- endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"""


def test_labels_run_from_the_prompts_end_to_the_turns_and_no_inner_token_is_a_stop(tmp_path):
    tokenizer, messages = with_template(CHANNELS), [*WITH_CALL, *chat("Sure?", "Yes")]
    _, spans, data = encode(tmp_path, tokenizer, {"messages": messages})
    assert spans == [' add<s>{"a": 1}<unk>', "=Two<|im_end|>", "=Yes</s>"]
    assert tokenizer.convert_ids_to_tokens(data.stop_ids) == ["<unk>", "</s>"]


def test_arguments_are_text_for_a_template_that_joins_them_as_text(tmp_path):
    call = "{{ call.function.name + call.function.arguments }}"
    turn = "{{ m.content or '' }}{% for call in m.tool_calls or [] %}" + call + "{% endfor %}</s>"
    tokenizer = with_template("{% for m in messages %}" + turn + "{% endfor %}")
    for arguments, written in (('{"a":1}', '{"a":1}'), ({"a": 1}, '{"a": 1}'), ("a=1", "a=1")):
        messages = copy.deepcopy(WITH_CALL)
        messages[1]["tool_calls"] = [{"function": {"name": "add", "arguments": arguments}}]
        assert encode(tmp_path, tokenizer, {"messages": messages})[1][0] == f"add{written}</s>"


def test_dropped_reasoning_is_counted_in_both_of_its_forms(tmp_path):
    messages = chat("a", "<think>first</think>A", "b", "B", "c", "C")
    messages[3]["thinking"], messages[5]["reasoning_content"] = "second", "last"
    text, _, data = encode(tmp_path, "qwen3", {"messages": messages})
    assert "last" in text and data.counts["train"]["dropped_reasoning"] == 2
    assert any("reasoning the chat template drops: 2" in note for note in data.notes)


def test_a_chat_is_accepted_though_the_template_refuses_its_beginning(tmp_path):
    guard = "{% if messages[-1].role == 'system' %}{{ raise_exception('No question') }}{% endif %}"
    tokenizer = with_template(guard + tokenizer_of("chatml").chat_template)
    record = {"system": "Greet", "messages": chat("", "Hello", "a", "b")[1:]}
    assert encode(tmp_path, tokenizer, record)[1] == ["Hello<|im_end|>", "b<|im_end|>"]


def test_a_sharegpt_turn_keeps_its_words_beside_a_call(tmp_path):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    turn = "{{ m.content or '' }}" + calls + "</s>"
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "So", "tool_calls": [CALL]}]
    tokenizer = with_template("{% for m in messages %}" + turn + "{% endfor %}")
    assert encode(tmp_path, tokenizer, {"conversations": turns})[1] == [f"So{json.dumps(CALL)}</s>"]


def test_any_role_that_the_template_writes_is_accepted_and_a_strange_one_is_counted(tmp_path):
    messages = [{"role": role, "content": "x"} for role in ("developer", "narrator", "assistant")]
    text, spans, data = encode(tmp_path, "chatml", {"messages": messages})
    assert text == tokenizer_of("chatml").apply_chat_template(messages, tokenize=False)
    assert spans == ["x<|im_end|>"] and data.counts["train"]["other_roles"] == 1


def test_the_template_gets_functions_documents_and_its_own_variables(tmp_path):
    loop = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    given = "{{ tools[0].function.name if tools }} {{ documents[0].text if documents }} {{ mood }} "
    record = {"functions": TOOLS, "documents": ["facts"], "chat_template_kwargs": {"mood": "calm"}}
    text = encode(tmp_path, with_template(given + loop), record | {"messages": chat("a", "b")})[0]
    assert text == "add facts calm a</s>b</s>"


IMAGE = [{"type": "image_url", "image_url": "a.png"}]


@pytest.mark.parametrize(
    ("family", "messages", "message"),
    [
        ("chatml", chat("a"), '"messages" has no assistant turn'),
        ("chatml", [*chat("a"), {"content": "b"}], 'message 2 .*"role" has no value'),
        ("chatml", [*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}], "0 or 1"),
        ("chatml", chat(IMAGE, "b"), "text alone"),
        ("chatml", "hello", "not valid JSON"),
        ("gemma", chat("a", "b")[::-1], "Roles must alternate"),
        ("gpt", chat("a", "b"), r"no chat template.*chat_template=chatml 'model\.add_tokens="),
        ("t5", chat("a", "b"), "not chats"),
    ],
)
def test_a_chat_that_cannot_be_trained_is_refused(tmp_path, family, messages, message):
    with pytest.raises(UserError, match=f"chats.jsonl, line 1: .*{message}"):
        prepared(save_records(tmp_path / "chats.jsonl", [{"messages": messages}]), family)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}{{ m.content }}<|done|>{% endfor %}", r'add_tokens=\["<\|done'),
        ("\n{% for m in messages %}{{ m.content", "broken in its line 2"),
        ("{{ messages[0].content }}", "does not write out"),
    ],
)
def test_a_template_that_cannot_work_is_refused(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        encode(tmp_path, with_template(template), {"messages": chat("a", "b")})


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_instruct_whose_pad_is_its_end_of_turn(tmp_path):
    tokenizer = load_tokenizer(ModelConfig(name="HuggingFaceTB/SmolLM2-135M-Instruct"))
    messages = [*chat("Say <|im_end|>", "No."), *WITH_CALL]
    _, spans, data = encode(tmp_path, tokenizer, {"messages": messages}, accept_dropped=True)
    assert spans == ["No.<|im_end|>", "Two<|im_end|>"]
    assert data.stop_ids == (data.pad_id,)
    assert data.train.row(0).input_ids.tolist().count(data.pad_id) == 1 + len(messages)
