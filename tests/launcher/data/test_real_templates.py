"""The templates that TRL ships, on multi-turn, reasoning and tool chats."""

import re

import pytest

from isotrain import UserError
from support.corpus import trained_spans
from support.real_templates import NAMES, encoder_for, tokenizer_for

pytestmark = pytest.mark.skipif(not NAMES, reason="needs `pip install --no-deps trl`")

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "p"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "d", "parameters": PARAMETERS}}
]
FUNCTION = {"name": "tide", "arguments": {"port": "MODEL1"}}
CALL = {"id": "abcdefghi", "type": "function", "function": FUNCTION}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def exchanges(reply):
    return [message for n in "12" for message in (said("user", f"OTHER{n}"), reply(n))]


CHATS = {
    "turns": exchanges(lambda n: said("assistant", f"MODEL{n}")),
    "reasoning": exchanges(lambda n: said("assistant", f"MODEL{n}", reasoning_content=f"WHY{n}")),
    "thinking": exchanges(lambda n: said("assistant", f"MODEL{n}", thinking=f"WHY{n}")),
    "inline": exchanges(lambda n: said("assistant", f"<think>\nWHY{n}\n</think>\n\nMODEL{n}")),
    "tool": [
        said("user", "OTHER1"),
        said("assistant", "", tool_calls=[CALL]),
        said("tool", "OTHER2", name="tide", tool_call_id=CALL["id"]),
        said("assistant", "MODEL2"),
    ],
}


def as_saved(tokenizer, messages, tools, **options):
    """None where the template refuses the chat, or writes text only if it comes in parts."""
    try:
        text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
    except Exception:
        return None
    return text if "OTHER1" in text else None


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_labels_are_what_the_model_writes_and_the_rest_is_counted(name):
    tokenizer = tokenizer_for(name)
    encoder, findings = encoder_for(tokenizer)
    for kind, messages in CHATS.items():
        tools = TOOLS if kind == "tool" else None
        expected = as_saved(tokenizer, messages, tools)
        findings.counts.clear()
        try:
            row = encoder.chat(messages, tools)
        except UserError:
            assert expected is None
            continue
        text, spans = tokenizer.decode(row.input_ids), trained_spans(row, tokenizer)
        for words in (r"MODEL\d", r"WHY\d"):
            assert re.findall(words, "".join(spans)) == re.findall(words, text)
        assert "OTHER" not in "".join(spans)
        assert findings.counts["dropped_turns"] == (0 if "MODEL1" in text else 1)
        thoughts = 0 if kind in ("turns", "tool") else 2
        assert findings.counts["dropped_reasoning"] == thoughts - text.count("WHY")
        stops = tuple(tokenizer.convert_ids_to_tokens(list(findings.stop_ids - findings.inner_ids)))
        assert spans[-1].endswith(stops)
        assert not any(stop in span[:-1] for stop in stops for span in spans)
        if expected and "strftime_now" not in tokenizer.chat_template:
            assert text in (expected, expected + tokenizer.eos_token)
            prompt = as_saved(tokenizer, messages[:-1], tools, add_generation_prompt=True)
            if text.startswith(prompt) and prompt != as_saved(tokenizer, messages[:-1], tools):
                assert text[len(prompt) :].startswith(spans[-1])


@pytest.mark.parametrize(
    ("name", "call", "stops"),
    [
        (
            "gptoss",
            ' to=functions.tide<|channel|>commentary json<|message|>{"port": "MODEL1"}<|call|>',
            {"<|call|>", "<|return|>"},
        ),
        (
            "gemma4",
            '<|tool_call>call:tide{port:<|"|>MODEL1<|"|>}<tool_call|><|tool_response>',
            {"<|tool_response>", "<turn|>"},
        ),
    ],
)
def test_a_call_is_trained_to_its_end_and_nothing_within_it_stops_the_model(name, call, stops):
    tokenizer = tokenizer_for(name)
    encoder, findings = encoder_for(tokenizer)
    assert trained_spans(encoder.chat(CHATS["tool"], TOOLS), tokenizer)[0] == call
    encoder.chat(CHATS["turns"])
    assert findings.stop_ids - findings.inner_ids == set(tokenizer.convert_tokens_to_ids(stops))


def test_words_that_a_template_puts_after_the_tools_result_leave_that_result_out():
    tokenizer, (question, call, result, _) = tokenizer_for("gemma4"), CHATS["tool"]
    row = encoder_for(tokenizer)[0].chat([question, call | {"content": "MODEL0"}, result], TOOLS)
    spans = trained_spans(row, tokenizer)
    assert [re.findall(r"MODEL\d|OTHER", span) for span in spans] == [["MODEL1"], ["MODEL0"]]
