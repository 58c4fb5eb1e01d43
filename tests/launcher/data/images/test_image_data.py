"""Images in the forms that people save them, and those that are named before training."""

import base64
import io
import json
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

from isotrain import UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.data.images import image_file
from isotrain.data.images.image_file import ImageFile
from isotrain.data.prepare import prepare_data
from isotrain.model.description import describe
from support.corpus import save_records
from support.images import exchange, picture, save_image_model, save_pictures


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("model"), "qwen3_5")


@pytest.fixture
def prepared(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_pictures(tmp_path, 1, 2)

    def prepared(source, *words):
        source = save_records(tmp_path / "a.jsonl", source) if isinstance(source, list) else source
        config = compose([f"model.name={model}", f"data.train={source}", *words])
        found = describe(config.model, config.task)
        return prepare_data(config, found.tokenizer, found.config, (), found.vision)

    return prepared


def parts(*images):
    return {"messages": exchange([*images, {"type": "text", "text": "Which?"}])}


URL = "data:image/png;base64," + base64.b64encode(picture(1)).decode()
PATHS, BYTES = ["1.png", "2.png"], [picture(1), picture(2)]
PLAIN = {"messages": exchange("Which?"), "images": PATHS}
MARKED = [{"from": "human", "value": "<image><image>Which?"}, {"from": "gpt", "value": "yes"}]
SLOT = {"type": "image"}


@pytest.mark.parametrize(
    "record",
    [
        parts(SLOT, SLOT | {"text": None, "index": 1}) | {"images": PATHS},
        parts(SLOT | {"image": "1.png"}, SLOT | {"path": "2.png"}),
        parts({"type": "image_url", "image_url": {"url": URL}}, SLOT) | {"image": "2.png"},
        {"conversations": MARKED, "Images": json.dumps(PATHS)},
        {"prompt": "Which?", "completion": "yes", "images": [{"path": path} for path in PATHS]},
        {"instruction": "<image><image>Which?", "output": "yes", "images": PATHS},
    ],
)
def test_every_form_gives_the_same_row(record, prepared):
    assert prepared([record]).fingerprint == prepared([PLAIN]).fingerprint
    assert prepared([record]).fingerprint != prepared([PLAIN | {"images": PATHS[::-1]}]).fingerprint


@pytest.mark.parametrize("saved", ["a.parquet", "folder"])
def test_bytes_give_what_paths_give(saved, prepared):
    text_only = {"messages": exchange("Who?"), "images": []}
    rows = datasets.Dataset.from_list([text_only, PLAIN | {"images": BYTES}, text_only])
    rows = rows.cast_column("images", datasets.List(datasets.Image()))
    (rows.to_parquet if "." in saved else rows.save_to_disk)(saved)
    data = prepared(saved)
    assert data.fingerprint == prepared([text_only, PLAIN, text_only]).fingerprint
    first, second, third = (data.train.row(number).images for number in range(3))
    assert [image.source for image in second[0]] == BYTES and first == third == ()


def test_the_cache_follows_the_images_and_the_processor(prepared, tmp_path):
    first = prepared([PLAIN])
    assert prepared([PLAIN]).counts["cached"]
    smaller = "model.image_processor.size={shortest_edge:64,longest_edge:64}"
    assert prepared([PLAIN], smaller).image_tokens == 2 < first.image_tokens

    shutil.copytree(tmp_path, copy := tmp_path.with_name(f"{tmp_path.name}-copy"))
    for folder, seed in ((copy, 13), (copy, 25), (tmp_path, 37)):
        (folder / "1.png").write_bytes(picture(seed))
        image = prepared(folder / "a.jsonl").train.row(0).images[0][0]
        assert image.decoded().tobytes() == Image.open(folder / "1.png").tobytes()
        assert prepared(folder / "a.jsonl").counts["cached"]
    with pytest.raises(UserError, match=r"1\.png has changed since the run began"):
        first.train.row(0).images[0][0].decoded()
    (tmp_path / "2.png").unlink()
    with pytest.raises(UserError, match="line 1: there is no image"):
        prepared([PLAIN])


def test_a_cut_image_is_refused_with_the_tokens_that_it_needs(prepared, tmp_path):
    (tmp_path / "square.png").write_bytes(picture(0, (32, 32)))
    record = {"messages": exchange("Behold<image>"), "image": "square.png"}  # 10 tokens, then 16
    with pytest.raises(UserError, match=r"line 2: data.seq_len=20 would cut an image.* 26 tokens"):
        prepared([{"messages": exchange("Who?")}, record], "data.seq_len=20")
    words = ("data.seq_len=20", "data.drop_long=true")
    data = prepared([{"messages": exchange("Who?")}, record], *words)
    assert (len(data.train), data.counts["train"]["too_long"]) == (1, 1)


def huge():
    Image.new("1", (10_000, 10_000)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()[:100]  # Its header alone is enough to refuse it.


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: picture(1)[:-200], r"1\.png is broken"),
        (lambda: b"", r"1\.png is none of PNG, JPEG"),
        (lambda: picture(1, format="EPS"), r"1\.png is none of PNG, JPEG"),
        (huge, r"1\.png has more than 80,000,000 pixels"),
        (lambda: picture(1, (300, 300)), r"1\.png has more than 100,000 bytes"),
        (lambda: picture(1, (900, 1)), "the model's processor refuses its images: .*aspect ratio"),
    ],
)
def test_a_bad_image_is_named_with_its_line(content, message, prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(image_file, "MOST_BYTES", 100_000)
    (tmp_path / "1.png").write_bytes(content())
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{message}"):
        prepared([PLAIN | {"images": None}, PLAIN])


@pytest.mark.parametrize(
    ("record", "words", "message"),
    [
        (PLAIN | {"images": "3.png"}, "", "there is no image '3.png'"),
        (PLAIN | {"images": "a" * 5000}, "", "there is no image 'aaa"),
        (PLAIN | {"images": "a\0b"}, "", "there is no image"),
        (PLAIN | {"images": "."}, "", "there is no image"),
        (PLAIN | {"images": [7]}, "", "must be a path or a file's bytes, and is 7"),
        (PLAIN | {"images": "https://example.invalid/a.png"}, "", "is not fetched"),
        (PLAIN | {"images": URL[:-3]}, "", "not valid base64"),
        (parts(SLOT) | {"images": PATHS}, "", '1 place for an image, and "images" has 2'),
        ({"messages": exchange("a", [SLOT]), "image": "1.png"}, "", "a reply holds an image"),
        ({"input_ids": [1, 2], "image": "1.png"}, "", "only a chat can show it"),
        (
            PLAIN,
            "model.chat_template='{% for m in messages %}{{ m.content }}<|eos|>{% endfor %}'",
            "writes .* 0 times for 2 images",
        ),
        (PLAIN | {"label": True}, "task=kto", "task=kto reads text alone"),
        (
            PLAIN | {"images": [], "photo": "1.png", "label": True},
            "task=kto data.columns.images=photo",
            "task=kto reads text alone",
        ),
        ({"chosen": "a b", "rejected": "a c", "image": "1.png"}, "task=dpo", "have no prompt"),
    ],
)
def test_a_bad_record_is_named_with_its_line(record, words, message, prepared):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 1: .*{message}"):
        prepared([record], *([words] if "'" in words else words.split()))


def test_no_command_packs_images(prepared):
    with pytest.raises(UserError, match=r"Rows with images need data\.pack=false"):
        prepared([PLAIN], "data.pack=true")


def test_a_prefix_reaches_a_text_prompt_with_images(prepared):
    record = {"prompt": "ch?", "completion": "yes", "images": PATHS}
    assert prepared([record], "data.prefix=Whi").fingerprint == prepared([PLAIN]).fingerprint


def test_a_typed_image_token_takes_no_images_place(prepared):
    typed = {"messages": exchange("<|image_pad|>")}
    data = prepared([PLAIN, typed, typed | {"images": PATHS}])
    counts = [(data.train.row(number).input_ids == 259).sum() for number in range(3)]
    assert counts == [data.image_tokens, 0, data.image_tokens]
    with pytest.raises(UserError, match="line 2: it has the model's image token and no image"):
        prepared([PLAIN, typed], "data.parse_special_tokens=true")


def test_the_data_command_shows_where_images_go(prepared, model, capsys):
    prepared([PLAIN])
    assert main(["data", f"model.name={model}", "data.train=a.jsonl"]) == 0
    shown = capsys.readouterr().out
    assert "<|image_pad|>*12<|vision_end|>Which?<|eos|><|bos|>a:⟦yes<|eos|>⟧" in shown
    assert "2.png" in shown and "The most image tokens in one example: 18." in shown


def _clear_palette():
    image = Image.new("P", (2, 1))
    image.putpalette([0, 0, 0, 128, 128, 128])
    image.putpixel((1, 0), 1)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("image", "kind"),
    [
        (Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 127]]], np.uint8)), "PNG"),
        (Image.fromarray(np.array([[[0, 0], [128, 255]]], np.uint8)), "PNG"),
        (_clear_palette(), "GIF"),
        (Image.fromarray(np.array([[65535, 128 * 257]], np.uint16)), "PNG"),
        (Image.fromarray(np.array([[1.0, 128 / 255]], np.float32)), "TIFF"),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_an_image_is_white_and_grey_as_a_person_sees_it(image, kind, tmp_path):
    image.save(content := io.BytesIO(), kind)
    pixels = np.asarray(ImageFile.found(content.getvalue(), tmp_path).decoded())
    assert pixels.tolist() == [[[255] * 3, [128] * 3]]
