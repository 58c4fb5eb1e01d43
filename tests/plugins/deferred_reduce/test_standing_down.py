import pytest

import isotrain
from isotrain import ModelFacts
from isotrain.compose.compose import compose
from isotrain_plugins.deferred_reduce import stand_down

SHARDED = "recipe=tiny cluster.hosts=2 cluster.devices=4 train.precision=bf16 parallel.zero=3"
SHARDED += " train.global_batch=256"


def reason(overrides, billions=1):
    facts = ModelFacts(int(billions * 1e9), False, "cuda", 80 * 2**30)
    return stand_down(compose([*SHARDED.split(), *overrides.split()]), facts)


@pytest.mark.parametrize(
    ("overrides", "billions", "words"),
    [
        ("parallel.zero=0", 1, "no shards"),
        ("cluster.hosts=1 cluster.devices=1", 1, "one data-parallel rank"),
        ("cluster.hosts=1 cluster.devices=8", 1, "within one host"),
        ("train.global_batch=8", 1, "only micro-batch"),
        ("deepspeed.zero_optimization.zero_quantized_gradients=true", 1, "own reduction"),
        ("", 14, "gradient of 52.2 GiB does not fit"),
        ("parallel.zero=2", 9, "does not fit"),
    ],
)
def test_stands_down_with_its_reason(overrides, billions, words):
    assert words in reason(overrides, billions)


@pytest.mark.parametrize(
    ("overrides", "billions"),
    [
        ("", 9),
        ("parallel.zero=1 parallel.pipeline=4", 14),
        ("parallel.offload=optimizer", 14),
        ("plugins.lora.enabled=true", 70),
        ("train.global_batch=8 plugins.deferred_reduce.enabled=true", 1),
        ("deepspeed.gradient_predivide_factor=1.0 deepspeed.prescale_gradients=false", 1),
    ],
)
def test_applies(overrides, billions):
    assert reason(overrides, billions) is None


def test_true_is_refused_where_it_does_not_fit(tmp_path):
    overrides = "cluster.devices=2 parallel.zero=2 cluster.memory_gb=0.001 data.eval=null"
    overrides += f" recipe=tiny plugins.deferred_reduce.enabled=true run.dir={tmp_path}"
    with pytest.raises(isotrain.UserError, match=r"enabled=true cannot work.*does not fit"):
        isotrain.train(overrides.split())
