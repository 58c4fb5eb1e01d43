import random

import datasets
import pytest
import transformers

import isotrain
from isotrain.testing import check_layouts
from isotrain_plugins.tag.conll import sentences
from isotrain_plugins.tag.entities import entity_counts
from support.adapting import LORA, refusal
from support.encoders import WORDS, rows_of, save_encoder, save_records, words_for

TOKENS, TAGS = ["bas", "#", "casx", "da"], ["B-PER", "O", "B-LOC", "I-LOC"]
NAMES, X = ["O", "B-LOC", "I-LOC", "B-PER"], -100


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


def test_every_spelling_gives_the_same_row(base, tmp_path, capsys):
    pairs = list(zip(TOKENS, TAGS, strict=True))
    spaced = "-DOCSTART- -X- O\n\n" + "".join(f"{word} NN {tag}\n" for word, tag in pairs)
    (tmp_path / "a.txt").write_text(spaced)
    tabbed = "# id = 1\r\n" + "\r\n".join(f"{word}\t{tag}" for word, tag in pairs)
    (tmp_path / "b.conll").write_text(tabbed + "\r\n\t\r\n", encoding="utf-8-sig")
    save_records(tmp_path / "c.jsonl", [{"tokens": TOKENS, "tags": TAGS}])
    table = datasets.Dataset.from_list([{"tokens": TOKENS, "ner_tags": TAGS}])
    table.to_csv(tmp_path / "d.csv")
    numbered = datasets.List(datasets.ClassLabel(names=NAMES[::-1]))
    table.cast_column("ner_tags", numbered).to_parquet(tmp_path / "e.parquet")
    table.to_csv(tmp_path / "f.tsv", sep="\t")
    (tmp_path / "g.tsv").write_text("Word\tTag\n" + "".join(f"{w}\t{t}\n" for w, t in pairs))
    (tmp_path / "h.bio").write_text("".join(f"{tag}\t{word}\n" for word, tag in pairs))
    (tmp_path / "j.tsv").write_text(
        "".join(f'"{w}"\t"{t}"\n' for w, t in [("word", "tag"), *pairs])
    )
    counted = "".join(f"{n}\t{word}\t{tag}\n" for n, (word, tag) in enumerate(pairs, 1))
    (tmp_path / "i.tsv").write_text(f"#\tits source\t[2009-10-17]\n{counted}")
    for file in sorted(tmp_path.glob("?.*")):
        (row,) = rows_of(capsys, *words_for("tag", base, file))
        assert row["labels"] == [X, 3, X, 0, 1, X, X, 2, X], file


@pytest.mark.parametrize(
    ("words", "meant"),
    [(["en:At", "en:10:30", "en::"], ["At", "10:30", ":"]), (["re:", "re:a", "you"], None)],
)
def test_a_language_code_before_every_word_is_no_part_of_it(words, meant):
    ((_, sentence),) = sentences((f"{word}\tO" for word in words), None)
    assert sentence["tokens"] == (meant or words)


def test_conllu_gives_parts_of_speech():
    rest = "\t_" * 6
    lines = ["# text = al", f"1-2\tal\t_\t_{rest}", f"1\ta\ta\tADP{rest}", f"2\tel\tel\tDET{rest}"]
    assert list(sentences(iter(lines), None)) == [
        (3, {"tokens": ["a", "el"], "tags": ["ADP", "DET"]})
    ]


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (["1 ba B-ORG B-LOC", "2 ca I-ORG O"], "3 or 4"),
        (["1 ba B-ORG - eve", "2 ca I-ORG - -"], "3 or 5"),
        (["ba NN B-ORG 0.9", "ca NN I-ORG 0.7"], "3 or 4"),
    ],
)
def test_a_doubtful_column_is_the_users_choice(base, tmp_path, capsys, lines, options):
    (file := tmp_path / "a.conll").write_text("\n".join(lines))
    said = refusal(capsys, "data", *words_for("tag", base, file))
    assert f"a.conll: its tags may be in column {options}. Choose with task.column" in said
    assert list(sentences(iter(lines), 3)) == [
        (1, {"tokens": ["ba", "ca"], "tags": ["B-ORG", "I-ORG"]})
    ]


def test_words_that_are_numbers_do_not_number_a_file():
    lines = ["1 CD B-NUM", "2 CD O", "", "3 CD O", "ba NN B-PER"]
    found = [record["tokens"] for _, record in sentences(iter(lines), None)]
    assert found == [["1", "2"], ["3", "ba"]]


def test_a_long_record_is_cut_outside_its_entities(base, tmp_path, capsys):
    data = save_records(tmp_path / "long.jsonl", [{"tokens": TOKENS * 3, "tags": TAGS * 3}])
    rows = rows_of(capsys, *words_for("tag", base, data, "data.seq_len=8"))
    by_row = [[NAMES[label] for label in row["labels"] if label != X] for row in rows]
    assert [tag for tags in by_row for tag in tags] == TAGS * 3
    assert all(tags[0] != "I-LOC" for tags in by_row) and len(rows) > 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "ba O\nca B-X\n\nda O\nfa\nga O\n", "line 4: the word 'fa' has no tag"),
        ("a.conll", "ba O\nca B-X\n\nda O\nfa\n", "line 4: the word"),
        ("a.conll", "ba O\nca B-X\nda b-x\n", "has the tags B-X and b-x"),
        ("a.jsonl", '{"tokens": ["ba"], "tags": ["O", "B-X"]}', "has 1 words"),
    ],
)
def test_a_missing_tag_is_named(base, tmp_path, capsys, name, text, message):
    (tmp_path / name).write_text(text)
    assert message in refusal(capsys, "data", *words_for("tag", base, tmp_path / name))


def test_entities_count_whole_and_never_join_across_lines():
    pytest.importorskip("seqeval")
    labels, predicted = [[X, 1, X, 2], [2, 0, 3, X]], [[3, 1, 0, 0], [2, 0, 3, 3]]
    assert entity_counts(labels, predicted, NAMES) == {"found": 2, "actual": 3, "predicted": 3}
    assert entity_counts([[0, 0]], [[0, 1]], ["U-X", "O"])["actual"] == 2
    assert entity_counts(labels, predicted, ["NOUN", "VERB", "ADJ", "X"]) == {}


@pytest.fixture
def tagged(tmp_path):
    draw, records = random.Random(0), []
    for _ in range(120):
        words = [
            word + draw.choice(["", "s"]) for word in draw.choices(WORDS, k=draw.randint(2, 12))
        ]
        tags = [{"b": "B-PER", "c": "B-LOC"}.get(word[0], "O") for word in words]
        records.append({"tokens": words, "ner_tags": tags})
    return save_records(tmp_path / "tagged.jsonl", records)


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["", f"{LORA} optimizer.lr=0.02"])
def test_it_learns_and_the_pipeline_finds_the_entities(base, tagged, tmp_path, plugin):
    pytest.importorskip("seqeval")
    more = "optimizer=adamw optimizer.lr=0.005 train.steps=80 train.micro_batch=8 data.eval=0.1"
    run = isotrain.train(words_for("tag", base, tagged, more, plugin, f"run.dir={tmp_path}/run"))
    assert run.metrics[-1]["eval_f1"] > 0.9
    tag = transformers.pipeline("ner", str(run.dir / "model"), aggregation_strategy="first")
    found = [(entity["entity_group"], entity["word"]) for entity in tag("da bas fe co")]
    assert found == [("PER", "bas"), ("LOC", "co")]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layouts_follow_the_plain_loop(base, tagged, device):
    pytest.importorskip("seqeval")
    layout = "parallel.zero=2" + (" cluster.devices=2" if device == "cpu" else "")
    words = f"task=tag model.name={base} data.train={tagged} data.eval=0.1".split()
    assert check_layouts(*words, layouts=[layout]) == {layout: "matches"}
