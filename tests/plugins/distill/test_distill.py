"""Distillation keeps the promise, with a teacher that is split as the student is."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import isotrain
from isotrain import UserError
from isotrain.cli.main import main
from isotrain.compose.compose import compose
from isotrain.model.tokenizer import byte_tokenizer
from isotrain.preflight.plan.planning import make_plan
from isotrain.preflight.prepare import prepare
from isotrain.testing import LAYOUTS, check_layouts, tiny_run
from support.faults import local_plugin
from support.reference import read_metrics
from support.tiny import make_rows, save_model, save_rows

_, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
LORA, INT8 = "plugins.lora.enabled=true", "plugins.int8.enabled=true"
MIXED = ["task.temperature=2", "task.sft_share=0.3"]


def save_teacher(folder, **settings):
    """Wider and deeper than the student, with a soft cap, padding and opinions of its own."""
    sizes = {"vocab_size": 270, "hidden_size": 48, "num_hidden_layers": 3, "sliding_window": 6}
    sizes |= {"initializer_range": 0.2, "final_logit_softcapping": 3.0, "attention_dropout": 0.5}
    save_model(folder, "gemma2", **sizes | settings)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    return ["task=distill", f"task.teacher={save_teacher(tmp_path_factory.mktemp('teacher'))}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts",
    [
        [ZERO_3, f"{TENSOR} parallel.sequence=true", f"{PIPELINE} data.pack=true data.seq_len=40"],
        [f"{ZERO_2} task.divergence=reverse {LORA} {INT8}", f"{TENSOR} train.loss=model"],
    ],
    ids=["whole", "others"],
)
def test_it_follows_the_plain_loop(layouts, taught):
    assert check_layouts(*taught, *MIXED, layouts=layouts) == dict.fromkeys(layouts, "matches")


@pytest.mark.gpu
def test_it_follows_the_plain_loop_on_a_gpu(taught):
    layouts = ["train.micro_batch=auto", LORA]
    assert check_layouts(*taught, *MIXED, layouts=layouts) == dict.fromkeys(layouts, "matches")


@pytest.mark.slow
@pytest.mark.parametrize(("divergence", "beta"), [("forward", 0), ("reverse", 1)])
def test_it_agrees_with_trl(divergence, beta, tmp_path):
    trl_loss = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
    folders = save_model(tmp_path / "student"), save_model(tmp_path / "teacher", "gpt2")
    student, teacher = map(AutoModelForCausalLM.from_pretrained, folders)
    rows, sums = make_rows(6), torch.zeros(3)
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        output, targets = student(ids, labels=labels), teacher(ids).logits[:, :-1].detach()
        count = (labels[:, 1:] != -100).sum()
        kl = trl_loss(output.logits[:, :-1], targets, labels[:, 1:], beta, 0.5, reduction="sum")
        sums = sums + torch.stack([kl, output.loss * count, count])
    kl, usual = sums[:2] / sums[2]
    (loss := 0.99 * 0.5**2 * kl + 0.01 * usual).backward()

    words = f"task=distill task.divergence={divergence} task.temperature=0.5 task.sft_share=0.01"
    words += f" model.name={folders[0]} task.teacher={folders[1]} run.dir={tmp_path}/run"
    words += f" data.train={save_rows(tmp_path / 'rows.jsonl', rows)} train.global_batch=6"
    (ours,) = read_metrics(isotrain.train([*words.split(), "train.micro_batch=4"]).dir)
    expected = {"loss": loss.item(), "kl": kl.item(), "cross_entropy": usual.item()}
    norm = torch.nn.utils.get_total_norm([p.grad for p in student.parameters()])
    expected["grad_norm"] = norm.item()
    assert {key: ours[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_resume_and_eval_follow_the_teacher_and_export_needs_none(tmp_path, capsys):
    first, moved = save_teacher(tmp_path / "first"), tmp_path / "moved"
    words = ["task=distill", "schedule=constant", "optimizer.lr=1e-2"]
    whole = read_metrics(tiny_run(*words, f"task.teacher={first}").dir)[-1]
    words.append(f"run.dir={tmp_path / 'run'}")
    tiny_run(*words, f"task.teacher={first}", "train.steps=1", "train.micro_batch=auto")
    first.rename(moved)
    with pytest.raises(UserError, match="the content of the teacher has changed"):
        tiny_run(*words, f"task.teacher={save_teacher(first, initializer_range=0.3)}")
    run = tiny_run(*words, f"task.teacher={moved}", *ZERO_3.split())
    capsys.readouterr()
    assert main(["eval", str(run.dir), "--json"]) == 0
    keys = ["eval_loss", "eval_kl", "eval_cross_entropy", "eval_agreement"]
    for found in (read_metrics(run.dir)[-1], json.loads(capsys.readouterr().out)):
        assert [found[key] for key in keys] == pytest.approx([whole[key] for key in keys], abs=1e-4)
    shutil.rmtree(moved)
    assert main(["export", str(run.dir), str(tmp_path / "out")]) == 0


@pytest.mark.slow
def test_the_teacher_is_sharded_and_no_logits_are_whole(taught, tmp_path):
    body = """
        from torch.utils._python_dispatch import TorchDispatchMode

        from isotrain.objectives import cross_entropy

        class Watch(TorchDispatchMode):
            most = 0

            def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
                result = function(*arguments, **keywords or {})
                if getattr(result, "shape", ())[-1:] in [(259,), (270,)] and not function.is_view:
                    Watch.most = max(Watch.most, result[..., 0].numel())
                return result

        @hookimpl
        def wrap_step():
            cross_entropy._FEWEST_ROWS, cross_entropy._CHUNK_LOGITS = 8, {"cpu": 0}
            return Watch()

        @hookimpl
        def report(run):
            weights = list(run.frozen_models["teacher"]._run.model.parameters())
            held = sum(p.numel() + p.ds_tensor.numel() for p in weights)
            return {"rows": Watch.most, "share": held / sum(p.ds_numel for p in weights)}
    """
    words = [*ZERO_3.split(), "train.micro_batch=4", "train.steps=1"]
    run = tiny_run(*taught, *words, *local_plugin(tmp_path, "watch", body))
    assert read_metrics(run.dir)[0]["tokens"] > 60
    assert run.summary["plugins"]["watch"] == {"rows": pytest.approx(7, abs=1), "share": 0.5}


def sized(folder, model_type="llama", **sizes):
    AutoConfig.for_model(model_type, vocab_size=1000, **sizes).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_the_plan_counts_a_ranks_share_of_the_teacher(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
    student = sized(tmp_path / "student", num_hidden_layers=2, **sizes)
    teacher = sized(tmp_path / "teacher", num_hidden_layers=8, **sizes)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(teacher))
    size = 4 * skeleton.num_parameters()

    def weights(*words):
        config = compose([f"model.name={student}", "data.seq_len=64", *words])
        return max(stage.peak.weights for stage in make_plan(config, "cpu", top=0).given.stages)

    for layout in ("", ZERO_3, TENSOR, PIPELINE):
        added = weights("task=distill", f"task.teacher={teacher}", *layout.split())
        added -= weights(*layout.split())
        assert added == pytest.approx(size / (2 if layout else 1), rel=0.01), layout


def retokenized(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<other>"])
    tokenizer.save_pretrained(save_teacher(folder))
    return folder


@pytest.mark.parametrize(
    ("teacher", "words", "message"),
    [
        (retokenized, "", "tokenizers differ in 1, such as '<other>'"),
        (lambda folder: save_teacher(folder, vocab_size=200), "", "only 200 tokens"),
        (save_model, "", "it has 97 tokens, and the student has 259"),
        (lambda folder: save_model(folder, "t5"), "", "teacher: It is an encoder-decoder"),
        (lambda folder: folder, "", "task.teacher=.*teacher is not a folder with a config"),
        (lambda folder: "null", "", "task=distill needs a teacher"),
        (
            lambda folder: save_model(folder, "gpt2", vocab_size=259, n_positions=16),
            "",
            "teacher: data.seq_len=24 is more than the 16 positions",
        ),
        (
            lambda folder: save_teacher(folder, num_key_value_heads=1),
            TENSOR,
            "teacher: parallel.tensor=2 does not divide",
        ),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, words, message, tmp_path):
    student = save_model(tmp_path / "student", vocab_size=259)
    rows = save_rows(tmp_path / "rows.jsonl", make_rows(4, shortest=24))
    words += f" model.name={student} model.tokenizer=bytes data.train={rows} task=distill"
    with pytest.raises(UserError, match=message):
        config = compose([*words.split(), f"task.teacher={teacher(tmp_path / 'teacher')}"])
        prepare(config, tmp_path / "run")
