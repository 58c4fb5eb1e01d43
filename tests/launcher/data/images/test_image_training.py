"""Chats with images train alike in every layout, and as the model's own processor has them."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import isotrain
from isotrain import UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.model.description import describe
from isotrain.model.shrink import shorter_lengths
from isotrain.preflight.plan.planning import make_plan
from isotrain.preflight.prepare import prepare
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.faults import local_plugin
from support.images import FAMILIES, save_image_chats, save_image_model
from support.reference import read_metrics

_, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
LORA, INT8 = "plugins.lora.enabled=true", "plugins.int8.enabled=true"
TOWERS, RECOMPUTE = "model.train_towers=true", "plugins.recompute.enabled=true"


def job(folder, family, pairs=False):
    model, chats = save_image_model(folder / family, family), save_image_chats(folder, pairs=pairs)
    words = [f"model.name={model}", f"data.train={chats}", f"data.eval={chats}"]
    words.append("data.shuffle=false")
    return [*words, "task=dpo"] if pairs else words


def by_the_processor(processor, record, folder, **options):
    """A chat's inputs, from one call of transformers' own."""
    (asked, *rest), images = record["messages"], iter(record["images"])
    first, *others = asked["content"].split("<image>")
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image", "path": str(folder / next(images))}]
        parts += [{"type": "text", "text": text}]
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([asked | {"content": parts}, *rest], **options)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_that_of_transformers_alone(family, tmp_path):
    words = [*job(tmp_path, family), TOWERS, "train.global_batch=12", "train.micro_batch=5"]
    processor = describe(compose(words).model).vision.processor
    model = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / family)
    total = count = 0
    for record in map(json.loads, (tmp_path / "chats.jsonl").read_text().splitlines()):
        inputs = by_the_processor(processor, record, tmp_path)
        labels, trained = inputs["input_ids"].clone(), len(record["messages"][1]["content"]) + 1
        labels[:, :-trained] = -100
        total, count = total + model(**inputs, labels=labels).loss * trained, count + trained
    (total / count).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])

    (ours,) = read_metrics(tiny_run(*words, "train.steps=1").dir)
    assert ours["tokens"] == count
    assert ours["loss"] == pytest.approx(total.item() / count, abs=1e-4)
    assert ours["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pairs", "layouts"),
    [
        ("gemma3", False, [ZERO_3, f"{TENSOR} {TOWERS} train.micro_batch=auto"]),
        ("qwen3_5", False, [f"{ZERO_3} {TOWERS} {RECOMPUTE}", f"cluster.devices=2 {LORA} {INT8}"]),
        ("idefics3", False, [f"{ZERO_2} {TOWERS} {LORA} {RECOMPUTE}"]),
        ("idefics3", True, [f"{ZERO_3} train.global_batch=3"]),
    ],
)
def test_it_follows_the_plain_loop(family, pairs, layouts, tmp_path):
    """With two rows a step, first one rank has no image, and then a whole step has none."""
    words = [*job(tmp_path, family, pairs), "train.global_batch=2"]
    assert check_layouts(*words, layouts=layouts) == dict.fromkeys(layouts, "matches")


@pytest.mark.slow
@pytest.mark.parametrize("pairs", [False, True])
def test_an_exact_run_has_the_same_bits_where_ranks_share_the_tower(pairs, tmp_path):
    words = [*job(tmp_path, "idefics3", pairs), TOWERS, "train.exact=true", "train.global_batch=3"]
    alone, shared = (read_metrics(tiny_run(*words, *more).dir) for more in ([], ZERO_3.split()))
    assert [line["digest"] for line in shared] == [line["digest"] for line in alone]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_it_follows_the_plain_loop_on_a_gpu(family, tmp_path):
    layouts = ["train.micro_batch=auto", f"{LORA} {TOWERS} {RECOMPUTE}"]
    assert check_layouts(*job(tmp_path, family), layouts=layouts) == dict.fromkeys(
        layouts, "matches"
    )


@pytest.mark.slow
@pytest.mark.parametrize("towers", [False, True])
def test_the_result_answers_about_an_image_without_its_source(towers, tmp_path, capsys):
    words = [*job(tmp_path, "idefics3"), "model.image_processor.do_image_splitting=false"]
    run = tiny_run(*words, f"model.train_towers={towers}", "train.precision=bf16").dir
    before, after = (
        load_file(at / "model.safetensors") for at in (tmp_path / "idefics3", run / "model")
    )
    moved = {
        name for name in before if not before[name].to(after[name]).allclose(after[name], 0.005)
    }
    assert any("text_model" in name for name in moved)
    assert [any(part in name for name in moved) for part in ("vision", "connector")] == [towers] * 2
    if towers:  # The checkpoint then holds every weight.
        shutil.rmtree(tmp_path / "idefics3")

    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    loss = json.loads(capsys.readouterr().out)["eval_loss"]
    assert loss == pytest.approx(read_metrics(run)[-1]["eval_loss"], rel=0.01)

    images = [f"--image={tmp_path / name}" for name in ("8.png", "9.png")]
    asked = [str(run), "--prompt=?", "--max-tokens=6", "--json", "train.precision=fp32"]
    assert main(["generate", *asked, *images]) == 0
    processor = hf.AutoProcessor.from_pretrained(run / "model", backend="pil")
    record = {"messages": [{"role": "user", "content": "<image><image>?"}]}
    record["images"] = ["8.png", "9.png"]
    inputs = by_the_processor(processor, record, tmp_path, add_generation_prompt=True)
    assert inputs["pixel_values"].shape[1] == 2
    model = hf.AutoModelForImageTextToText.from_pretrained(run / "model", dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected.tolist()
    (tmp_path / "asked.json").write_text(json.dumps(record))
    assert main(["generate", str(run), f"--file={tmp_path / 'asked.json'}", *asked[2:]]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected.tolist()


@pytest.mark.slow
def test_replies_to_images_are_scored_alike_under_zero_3(tmp_path):
    words = [*job(tmp_path, "gemma3"), "eval.metrics=[chrf]", "eval.max_tokens=3", "train.steps=8"]
    whole, split = (
        read_metrics(tiny_run(*words, "optimizer.lr=0.02", *layout.split()).dir)[-1]["eval_chrf"]
        for layout in ("", ZERO_3)
    )
    assert whole == split > 0


@pytest.mark.slow
def test_a_resume_refuses_other_images(tmp_path):
    words = [*job(tmp_path, "gemma3"), f"run.dir={tmp_path / 'run'}"]
    isotrain.train([*words, "train.steps=1"])
    shutil.copyfile(tmp_path / "8.png", tmp_path / "0.png")
    with pytest.raises(UserError, match="training data"):
        isotrain.train([*words, "train.steps=2"])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_counts_the_tower(family, tmp_path):
    model = f"model.name={save_image_model(tmp_path, family)}"

    def peak(*words, image_tokens=40):
        config = compose([model, "data.seq_len=128", "train.micro_batch=4", *words])
        return make_plan(config, "cpu", top=0, image_tokens=image_tokens).given.peak_bytes

    assert peak() < peak(TOWERS, image_tokens=20) < peak(TOWERS)
    assert peak(TOWERS, RECOMPUTE) - peak(RECOMPUTE) < 0.7 * (peak(TOWERS) - peak())


def test_verify_leaves_a_towers_windows_whole():
    assert shorter_lengths(hf.Qwen2_5_VLConfig(), 16).keys() <= {"text_config"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (PIPELINE, "Rows with images need parallel.pipeline=1"),
        (f"{TENSOR} parallel.sequence=true", "Rows with images need parallel.sequence=false"),
        ("plugins.unpad.enabled=true", "unpad.enabled=true cannot work here: an image's mask"),
        ("train.packed_attention=by_example", "rows with images take the model's own masks"),
        (f"{TOWERS} data.ignore_columns=[images]", "train_towers has no effect, since no row has"),
        ("model.image_processor.sise=3", "not a setting of .*Did you mean size"),
    ],
)
def test_what_cannot_work_is_refused(words, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(compose([*job(tmp_path, "idefics3"), *words.split()]), tmp_path / "run")


@pytest.mark.gpu
def test_a_gpus_images_are_prepared_on_several_threads_with_the_same_result(tmp_path):
    body = """
        import threading

        @hookimpl
        def after_step(metrics):
            threads = threading.enumerate()
            metrics["loaders"] = sum("isotrain-loader" in thread.name for thread in threads)
    """
    words = [*job(tmp_path, "idefics3"), "train.steps=6", *local_plugin(tmp_path, "threads", body)]
    one, three = (read_metrics(tiny_run(*words, f"data.workers={n}").dir) for n in (1, 3))
    assert (one[0]["loaders"], three[0]["loaders"]) == (1, 3)
    assert [line["loss"] for line in three] == pytest.approx(
        [line["loss"] for line in one], abs=1e-3
    )
