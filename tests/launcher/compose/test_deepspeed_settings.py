import json

import pytest

from isotrain.compose.compose import compose
from isotrain.config.convert import flatten, saved_text
from support.plugin_packages import refusal, write

AUTO = "auto"
TRAINER_STYLE = {
    "train_batch_size": AUTO,
    "train_micro_batch_size_per_gpu": AUTO,
    "gradient_accumulation_steps": AUTO,
    "gradient_clipping": AUTO,
    "bf16": {"enabled": AUTO},
    "fp16": {"enabled": AUTO, "hysteresis": 3},
    "optimizer": {"type": "AdamW", "params": {"lr": AUTO, "betas": AUTO, "eps": AUTO}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": AUTO, "warmup_num_steps": AUTO, "total_num_steps": AUTO},
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none", "pin_memory": True},
        "reduce_bucket_size": AUTO,
        "sub_group_size": 1e9,
    },
}


def with_prefix(words):
    return [word.replace("ds.", "deepspeed.", 1) for word in words.split()]


def test_a_trainer_file_is_folded_in_and_the_saved_config_stands_alone(tmp_path):
    file = write(tmp_path / "ds.json", json.dumps(TRAINER_STYLE))
    config = compose([f"deepspeed_file={file}", "deepspeed.fp16.hysteresis=4", "optimizer.lr=0.1"])
    assert (config.parallel.zero, config.parallel.offload) == (3, "optimizer")
    assert (config.schedule.name, config.optimizer.lr) == ("linear", 0.1)
    assert config.deepspeed == {
        "fp16": {"hysteresis": 4},
        "zero_optimization": {"offload_optimizer": {"pin_memory": True}, "sub_group_size": 1e9},
    }
    file.unlink()
    assert compose([f"recipe={write(tmp_path / 'config.yaml', saved_text(config))}"]) == config


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("ds.zero_optimization.stage=2 parallel.zero=2", {"parallel.zero": 2}),
        ("ds.gradient_clipping=0", {"train.clip": None}),
        ("ds.bf16.enabled=true train.precision=auto", {"train.precision": "bf16"}),
        ("ds.bfloat16.enabled=false", {"train.precision": "fp32"}),
        ("ds.fp16.enabled=false train.precision=bf16", {"train.precision": "bf16"}),
        ("ds.train_batch_size=48", {"train.global_batch": 48}),
        (
            "ds.train_micro_batch_size_per_gpu=3 ds.gradient_accumulation_steps=5"
            " cluster.devices=2",
            {"train.global_batch": 30, "train.micro_batch": 3},
        ),
        (
            "ds.gradient_accumulation_steps=4 train.global_batch=24 cluster.devices=2",
            {"train.global_batch": 24, "train.micro_batch": 3},
        ),
        (
            "ds.zero_optimization={stage:3,offload_param:{device:cpu}}",
            {"parallel.offload": "parameters"},
        ),
        (
            "recipe=shakespeare ds.optimizer={type:SGD,params:{lr:0.5,momentum:0.9}}",
            {"optimizer.name": "sgd", "optimizer.lr": 0.5, "optimizer.momentum": 0.9},
        ),
        (
            "ds.scheduler={type:WarmupCosineLR,params:{total_num_steps:9,cos_min_ratio:0.5}}"
            " ds.scheduler.params={warmup_num_steps:2,warmup_type:linear} optimizer.lr=0.2",
            {"schedule.decay_steps": 9, "schedule.warmup_steps": 2, "schedule.min_lr": 0.1},
        ),
    ],
)
def test_settings_that_are_ours_move_to_our_keys(words, expected):
    config = compose(with_prefix(words))
    assert {key: flatten(config)[key] for key in expected} == expected
    assert config.deepspeed == {}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            "ds.zero_optimization.stage=2 parallel.zero=0",
            "deepspeed.zero_optimization.stage=2 contradicts parallel.zero=0",
        ),
        ("ds.gradient_clipping=1 train.clip=null", "contradicts train.clip=null"),
        ("ds.bf16.enabled=false train.precision=bf16", "contradicts train.precision=bf16"),
        ("ds.bf16.enabled=true ds.fp16.enabled=true", "contradicts deepspeed.fp16.enabled=true"),
        ("ds.bf16.enabled=maybe", "Use true or false"),
        ("ds.optimizer.type=SGD optimizer=adamw", "contradicts optimizer=adamw"),
        ("ds.optimizer.type=SGD optimizer.eps=1", "contradicts optimizer.eps=1"),
        (
            "ds.gradient_accumulation_steps=3 train.global_batch=8 train.micro_batch=2",
            "gradient_accumulation_steps=3 contradicts train.global_batch=8",
        ),
        ("ds.gradient_accumulation_steps=2 train.micro_batch=auto", "a fixed micro-batch"),
        ("ds.zero_optimization.stage=5", "deepspeed.zero_optimization.stage=5: parallel.zero=5"),
        ("ds.zero_optimization.offload_optimizer.device=nvme", "Use cpu or none"),
        ("ds.zero_optimization.offload_optimizer.device=cpu", "Set parallel.zero=1"),
        ("ds.optimizer.type=Lamb", "use optimizer=adamw"),
        ("ds.optimizer={type:Adam,params:{amsgrad:true}}", "amsgrad=true has no equal"),
        ("ds.optimizer={type:Adam,params:{adam_w_mode:false}}", "is not AdamW"),
        ("ds.scheduler.type=OneCycle", "use schedule=cosine"),
        ("ds.scheduler={type:WarmupLR,params:{warmup_num_steps:5}}", "warmup_type=linear"),
        (
            "ds.optimizer.params.lr=0.1 ds.scheduler.params.warmup_max_lr=0.2",
            "warmup_max_lr=0.2 contradicts deepspeed.optimizer.params.lr=0.1",
        ),
    ],
)
def test_what_contradicts_or_cannot_be_expressed_is_refused(words, expected):
    assert expected in refusal(*with_prefix(words))


def test_a_contradiction_names_both_files(tmp_path):
    file = write(tmp_path / "ds.json", '{"zero_optimization": {"stage": 2}}')
    recipe = write(tmp_path / "r.yaml", "defaults: [tiny]\nparallel:\n  zero: 1")
    message = refusal(f"recipe={recipe}", f"deepspeed_file={file}")
    assert f"stage=2 in {file} contradicts parallel.zero=1 ({recipe}, line 3)" in message


def test_comments_trailing_commas_and_a_byte_order_mark(tmp_path):
    file = tmp_path / "ds.json"
    text = '{ // mine\r\n"a": "http://x/#,}", /* b,\r\n*/ "c": [1,], # end\r\n}'
    file.write_bytes(text.encode("utf-8-sig"))
    assert compose([f"deepspeed_file={file}"]).deepspeed == {"a": "http://x/#,}", "c": [1]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('/*\n*/{"a": 1\n"b" 2}', "line 3: broken JSON"),
        ('{"a": True,\n"b": 2}', "True, is no value"),
        ("", "one JSON object"),
        ('{"a": 1, "a": 2}', '"a" is given twice'),
        ("[]", "one JSON object"),
        (None, "cannot be read"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, text, expected):
    if text is not None:
        write(tmp_path / "ds.json", text)
    assert expected in refusal(f"deepspeed_file={tmp_path / 'ds.json'}")


def test_a_file_is_hjson_and_its_floats_stay_floats(tmp_path):
    text = "{\n  zero_optimization: {\n    stage: 2 # sharded\n    reduce_bucket_size: 5e8\n  }\n}"
    config = compose([f"deepspeed_file={write(tmp_path / 'ds.json', text)}"])
    size = config.deepspeed["zero_optimization"]["reduce_bucket_size"]
    assert (config.parallel.zero, size, type(size)) == (2, 5e8, float)
