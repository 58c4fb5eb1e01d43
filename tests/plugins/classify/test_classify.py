"""Labels are read as they are meant, and the model is one that transformers can use."""

import json
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from isotrain import UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.data.display import describe_row
from isotrain.data.prepare import prepare_data
from isotrain.model.survey import surveyed
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.corpus import all_rows, save_records, tokenizer_of
from support.plugin_packages import refusal
from support.reference import read_metrics

ZERO_3, TENSOR, PIPELINE = LAYOUTS[2:]
LORA, BERT = "plugins.lora.enabled=true", "model.config.model_type=bert"
BINARY = [(1,), (0,), (1,), (1,), (0,), (0,)]
NAMES = ["none", "one", "two"]
LABELS = {
    "single": lambda n: NAMES[n % 3],
    "multi": lambda n: NAMES[n % 2 : n % 4],
    "number": lambda n: n % 3 / 2,
}


def read(folder, labels, *overrides, text="Some text.", kind="bytes"):
    path = save_records(folder / "rows.jsonl", [{"text": text, "label": label} for label in labels])
    config = compose(["task=classify", f"data.train={path}", "data.eval=null", *overrides])
    config, tokenizer = surveyed(config), tokenizer_of(kind)
    data = prepare_data(config, tokenizer, SimpleNamespace(vocab_size=len(tokenizer)))
    return config.task, all_rows(data.train)


@pytest.mark.parametrize(
    ("labels", "shown"),
    [
        (["spam", "ham"], ["spam", "ham"]),
        ([["b", "a"], []], ["a, b", "(none)"]),
        ([0.5, -2.25], ["0.5", "-2.25"]),
    ],
)
def test_data_shows_each_rows_own_label(tmp_path, labels, shown):
    task, rows = read(tmp_path, labels)
    endings = [describe_row(row, None, task).splitlines()[-1] for row in rows]
    assert endings == [f"target: ⟦{label}⟧" for label in shown]


@pytest.mark.parametrize(
    ("labels", "overrides", "problem", "names", "values"),
    [
        (["spam", "ham", " spam"], "", "single", ["ham", "spam"], [(1,), (0,), (1,)]),
        ([10, "9", 9.0], "", "single", ["9", "10"], [(1,), (0,), (0,)]),
        ([True, "FALSE"], "", "single", ["false", "true"], [(1,), (0,)]),
        (
            [1, "bad", 2],
            "task.labels=[bad,fair,good]",
            "single",
            ["bad", "fair", "good"],
            [(1,), (0,), (2,)],
        ),
        ([["b", "a"], [], "['b']", "a"], "", "multi", ["a", "b"], [(1, 1), (0, 0), (0, 1), (1, 0)]),
        (["Yes", "No", "yes", " yes", "NO", "No"], "", "single", ["No", "yes"], BINARY),
        (["ok", "bad", "ok.", "ok", "bad.", "bad"], "", "single", ["bad", "ok"], BINARY),
        (["1", "0", "TRUE", "yes", "FALSE", "0"], "", "single", ["0", "1"], BINARY),
        (
            ["caf\xe9", "Bar", "cafe\u0301", "Caf\xe9", "BAR", "Bar"],
            "",
            "single",
            ["Bar", "Caf\xe9"],
            BINARY,
        ),
        (["c", "C"], "task.labels=[C,c]", "single", ["C", "c"], [(1,), (0,)]),
        (["NA", "EU"], "task.labels=[EU,NA]", "single", ["EU", "NA"], [(1,), (0,)]),
        (["pos", "NA", "neg"], "data.on_error=skip", "single", ["neg", "pos"], [(1,), (0,)]),
        (["[gone]", "Paris, TX"], "", "single", ["Paris, TX", "[gone]"], [(1,), (0,)]),
        (["1.10", "1.1"], "task.problem=single", "single", ["1.1", "1.10"], [(1,), (0,)]),
        *(
            ([both, only], overrides, "multi", ["a b", "c"], [(1, 1), (0, 1)])
            for both, only, overrides in [
                ("['a b' 'c']", "['c']", ""),
                ("[np.str_('a b'), np.str_('c')]", "[np.str_('c')]", ""),
                ("{'c', 'a b'}", "('c',)", ""),
                ("[a b, c]", "c", ""),
                ("a b | c", "c", "task.separator=|"),
                ("a b, c", "c", "task.separator=','"),
            ]
        ),
        *(
            (flags, "", "multi", ["0", "1"], [(0, 1), (1, 0)])
            for flags in ([[0, 1], [1, 0]], ["[0. 1.]", "[ True False]"], [[0.0, 1.0], "[1,0]"])
        ),
        ([[0.25, 1, 0]], "task.labels=[a,b,c]", "multi", ["a", "b", "c"], [(0.25, 1, 0)]),
        ([[0, 1], [1]], "", "multi", ["0", "1"], [(1, 1), (0, 1)]),
        (["4,5", "1.200"], "task.decimal=comma", "number", None, [(4.5,), (1200,)]),
        (["1,200", "2.5"], "task.decimal=point", "number", None, [(1200,), (2.5,)]),
        (
            ["1,234.5", "2 234,5", "3.234,5"],
            "task.problem=number",
            "number",
            None,
            [(1234.5,), (2234.5,), (3234.5,)],
        ),
        (["3.750", "0.250"], "", "number", None, [(3.75,), (0.25,)]),
        (["12.5%", "50%"], "", "number", None, [(0.125,), (0.5,)]),
        ([1, "2.5"], "", "number", None, [(1,), (2.5,)]),
        ([1, 5], "task.problem=number", "number", None, [(1,), (5,)]),
    ],
)
def test_labels_are_found(tmp_path, labels, overrides, problem, names, values):
    task, rows = read(tmp_path, labels, *overrides.split())
    assert (task.problem, task.labels, [row.values for row in rows]) == (problem, names, values)


@pytest.mark.parametrize(
    ("labels", "overrides", "message"),
    [
        (["a", "b", None], "", 'line 3: "label" has no value'),
        (["a", "a"], "", "only one label"),
        (["a", "c"], "task.labels=[a,b]", "line 2: the label 'c' is not one of a, b"),
        ([1, 0], "task.labels=[1,2]", "line 2: the label '0' is not one of"),
        ([[0, 1, 0], [1]], "", "line 1: .* repeats a label"),
        ([[0, 1, 0], [1, 0, 0]], "task.labels=[a,b] task.flags=true", "for each of the 2 labels"),
        (["pos", "neg", "NA"], "", "line 3: the label NA is a missing value or a class"),
        (["pos", "neg", "#N/A"], "", "line 3: .* data.on_error=skip"),
        (["1.1", "1.10", "2.1"], "", "one number or two names. .*task.problem=single"),
        (["1.200", "3.500", "900"], "", "1200 or 1.2. .*task.decimal=comma"),
        (["1.500", "0.25", "1,200"], "task.problem=number", "1,200, which is 1200 or 1.2"),
        (["sport|news", "news", "sport"], "", "one name or several. .*task.separator"),
        (["sport, news", "news, sport"], "", "one name or several"),
        (["$4.50", "$3"], "", "line 1: .* must be a number"),
        (["[0 1 ... 0]", "[1 0 0]"], "", "line 1: numpy has cut this list"),
        (["a", "b", {"a": 1}], "", "line 3: a value is an object"),
        (["a", ["b"]], "task.problem=single", "line 2: .* needs task.problem=multi"),
        ([0.5, "nan"], "task.problem=number", "line 2: .* must be a number"),
        ([0.5, 3, "n/a"], "", "line 3: .* must be a number"),
        (["3", "0,5"], "", "a decimal comma .* or a list of two labels"),
    ],
)
def test_a_label_that_cannot_be_meant_is_refused(tmp_path, labels, overrides, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, labels, *overrides.split())


def test_options_that_cannot_work_are_refused():
    assert "has no labels" in refusal("task=classify", "task.problem=number", "task.labels=[a,b]")
    assert "each given once" in refusal("task=classify", "task.labels=[a,a]")


def test_a_long_text_is_cut_as_the_tokenizer_cuts_it(tmp_path):
    text = "The list of things. " * 9
    _, (row, _) = read(tmp_path, "ab", "data.seq_len=8", text=text, kind="t5")
    assert (
        row.input_ids.tolist() == tokenizer_of("t5")(text, max_length=8, truncation=True).input_ids
    )


def records(problem):
    return [{"text": str(7**n), "label": LABELS[problem](n)} for n in range(19)]


def job(folder, problem):
    train = save_records(folder / "train.jsonl", records(problem)[:12])
    held_out = save_records(folder / "eval.jsonl", records(problem)[12:])
    return ["task=classify", f"data.train={train}", f"data.eval={held_out}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "layout"),
    [
        ("single", f"{ZERO_3} {BERT} {LORA} plugins.int8.enabled=true"),
        ("multi", TENSOR),
        ("number", PIPELINE),
    ],
)
def test_it_follows_the_plain_loop(problem, layout, tmp_path):
    assert check_layouts(*job(tmp_path, problem), layouts=[layout]) == {layout: "matches"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "model"), [("single", BERT), ("multi", "train.micro_batch=auto")]
)
def test_a_pipeline_gives_the_labels_that_were_evaluated(problem, model, tmp_path, capsys):
    run = tiny_run(*job(tmp_path, problem), model, "cluster.devices=2", "optimizer.lr=1e-2")
    classify = pipeline("text-classification", run.dir / "model", top_k=None)
    pairs = []
    for record in records(problem)[12:]:
        (scores,) = classify(record["text"])
        if problem == "single":
            pairs.append(({record["label"]}, {scores[0]["label"]}))
        else:
            pairs.append((set(record["label"]), {s["label"] for s in scores if s["score"] > 0.5}))
    f1 = [
        2 * sum(name in wanted & given for wanted, given in pairs) / named
        for name in NAMES
        if (named := sum((name in wanted) + (name in given) for wanted, given in pairs))
    ]
    expected = {
        "eval_accuracy": sum(wanted == given for wanted, given in pairs) / len(pairs),
        "eval_f1": sum(f1) / len(f1),
    }
    capsys.readouterr()
    assert main(["eval", str(run.dir), "--json"]) == 0
    for results in (read_metrics(run.dir)[-1], json.loads(capsys.readouterr().out)):
        assert {key: results[key] for key in expected} == pytest.approx(expected)


@pytest.mark.gpu
def test_it_follows_the_plain_loop_on_a_gpu(tmp_path):
    assert check_layouts(*job(tmp_path, "multi"), layouts=[BERT]) == {BERT: "matches"}


@pytest.mark.slow
def test_lora_trains_the_head_whole_and_its_adapter_holds_it(tmp_path):
    base = tiny_run().dir / "model"
    run = tiny_run(*job(tmp_path, "single"), f"model.name={base}", LORA, "optimizer.lr=1e-2")
    auto = AutoModelForSequenceClassification
    merged = auto.from_pretrained(run.dir / "model")
    adapted = auto.from_pretrained(base, config=merged.config)
    adapted = PeftModel.from_pretrained(adapted, run.dir / "model" / "adapter")
    inputs = AutoTokenizer.from_pretrained(base)("2401", return_tensors="pt")
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-5, rtol=0)
    report = run.summary["plugins"]["lora"]
    assert report["layers"] == 14 and merged.config.id2label == dict(enumerate(NAMES))


def test_thousands_of_labels_take_room_only_where_they_apply(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    task, rows = read(tmp_path, [[f"a{n}", f"b{n}"] for n in range(1000)])
    chosen = [name for name, value in zip(task.labels, rows[7].values, strict=True) if value]
    assert chosen == ["a7", "b7"]
    assert sum(file.stat().st_size for file in tmp_path.glob("cache/**/values")) < 1000 * 100
