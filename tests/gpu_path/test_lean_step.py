"""What a step asks of a GPU, counted on the soft device: launches, waits and contexts."""

import pytest
import torch

from isotrain.testing import LAYOUTS, tiny_run
from support.families import family
from support.faults import local_plugin
from support.gpu_path import need_the_interpreter

DATA, ZERO_2, ZERO_3, TENSOR, PIPELINE = LAYOUTS
LAYERS = 2

COUNTER = """
    import contextlib, soft_cuda

    def since(before):
        return {key: count - before[key] for key, count in soft_cuda.counts().items()}

    @hookimpl
    @contextlib.contextmanager
    def wrap_step(run):
        run.state("counter")["before"] = before = soft_cuda.counts()
        yield
        run.state("counter")["passes"] = since(before)

    @hookimpl
    def after_step(run):
        run.state("counter")["step"] = since(run.state("counter")["before"])

    @hookimpl
    def report(run):
        return {"ranks": run.grid.gather_objects(run.state("counter"))}
"""


def counted(folder, *settings):
    """For each rank, the launches and waits of the last step, and of its passes alone."""
    words = ["data.eval=null", "plugins.liger.enabled=false", *" ".join(settings).split()]
    run = tiny_run(*words, *local_plugin(folder, "counter", COUNTER))
    return run.summary["plugins"]["counter"]["ranks"]


@pytest.mark.soft_gpu
@pytest.mark.parametrize("layout", ["", ZERO_2, ZERO_3, TENSOR, PIPELINE])
def test_a_dense_step_waits_only_once_its_passes_are_launched(tmp_path, layout):
    for rank in counted(tmp_path, "train.precision=bf16", layout):
        # DeepSpeed's ZeRO-3 ends each of a rank's two backward passes by waiting for its stream.
        assert rank["passes"]["waits"] == (2 if layout == ZERO_3 else 0)
        assert rank["passes"]["launches"] > 100
        # One wait is for the norm, and one for the loss. ZeRO's own step adds a few.
        assert rank["step"]["waits"] <= (2 if layout in ("", TENSOR) else 6)


@pytest.mark.soft_gpu
def test_lora_with_dropout_adds_under_20_launches_to_a_layer(tmp_path):
    lora = "plugins.lora.enabled=true plugins.lora.dropout=0.1"
    (plain,), (adapted,) = (counted(tmp_path, "train.micro_batch=7", x) for x in ("", lora))
    added = adapted["step"]["launches"] - plain["step"]["launches"]
    assert 0 < added / (7 * LAYERS) < 20


@pytest.mark.soft_gpu
@pytest.mark.parametrize("layout", ["", ZERO_3])
def test_an_exact_step_waits_only_at_its_end(tmp_path, layout):
    for rank in counted(tmp_path, "train.exact=true", layout):
        assert rank["passes"]["waits"] == 0 and rank["step"]["waits"] <= 4


@pytest.mark.soft_gpu
def test_a_mixture_waits_only_for_the_sizes_of_an_expert_split(tmp_path, monkeypatch):
    """This is an A100 in fp16, on which torch would wait at each of its products."""
    need_the_interpreter()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("SOFT_CUDA_CAPABILITY", "8.0")
    job = f"{family('mixtral', 'output_router_logits=true')} train.precision=fp16"
    job += " train.micro_batch=7 train.steps=2 deepspeed.fp16.initial_scale_power=8"
    for layout, waits in ((PIPELINE, 0), (f"{DATA} parallel.expert=2", LAYERS)):
        assert [rank["passes"]["waits"] for rank in counted(tmp_path, job, layout)] == [waits] * 2


@pytest.mark.gpu
def test_a_rank_that_saves_opens_no_context_on_another_gpu(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    body = """
        @hookimpl
        def report(run):
            devices = range(torch.cuda.device_count())
            own = [number for number in devices if torch._C._cuda_hasPrimaryContext(number)]
            return {"contexts": run.grid.gather_objects(own)}
    """
    words = [*ZERO_3.split(), "train.micro_batch=auto", "checkpoint.every=1"]
    run = tiny_run(*words, *local_plugin(tmp_path, "seen", body))
    assert run.summary["plugins"]["seen"]["contexts"] == [[0], [1]]


@pytest.mark.gpu
def test_cudas_settings_are_made_before_its_first_use(tmp_path):
    body = """
        NAMES = ("CUBLAS_WORKSPACE_CONFIG", "PYTORCH_ALLOC_CONF")

        @hookimpl
        def transform_model(run):
            if run.purpose == "plan" and run.device.type == "cuda":  # the trial of memory
                (run.dir.parent / "seen").write_text(" ".join(map(os.getenv, NAMES)))
    """
    words = ["train.exact=true", "plugins.recompute.enabled=true", "plugins.recompute.share=auto"]
    run = tiny_run(*words, f"run.dir={tmp_path / 'run'}", *local_plugin(tmp_path, "early", body))
    assert (tmp_path / "seen").read_text() == ":4096:8 expandable_segments:True"
    assert run.summary["exact"]["cuBLAS workspace"] == ":4096:8"
