import torch
from safetensors.torch import load_file

from isotrain.testing import check_layouts, tiny_run

ON = ("plugins.ema.enabled=true", "plugins.ema.decay=0.75", "schedule=constant")


def weights(run):
    return load_file(run.dir / "model" / "model.safetensors")


def test_the_export_is_the_average_also_after_a_change_of_layout(tmp_path):
    first, second = (weights(tiny_run("schedule=constant", f"train.steps={n}")) for n in (1, 2))
    folder, two = f"run.dir={tmp_path}", "cluster.devices=2"
    tiny_run(*ON, folder, two, "parallel.tensor=2", "train.steps=1")
    averaged = weights(tiny_run(*ON, folder, two, "parallel.zero=3", "train.steps=2"))
    for name, value in averaged.items():
        expected = 0.75 * first[name] + 0.25 * second[name]
        torch.testing.assert_close(value, expected, atol=2e-5, rtol=0)


def test_the_layout_does_not_change_the_result():
    assert set(check_layouts(*ON).values()) == {"matches"}


def test_it_averages_adapters():
    layouts = ["cluster.devices=2 parallel.pipeline=2"]
    results = check_layouts(*ON, "plugins.lora.enabled=true", layouts=layouts)
    assert set(results.values()) == {"matches"}
