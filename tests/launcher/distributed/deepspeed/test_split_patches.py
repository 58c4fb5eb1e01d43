"""The private parts of DeepSpeed that the engines lean on are still where they were."""

import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime import utils
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from isotrain.distributed.deepspeed.stage_messages import Headers
from isotrain.runtime.grid import Grid

MARKS = ["ds_pipe_replicated", "is_model_parallel_parameter("]
RELIED_ON = {
    "stage_messages.py": [
        (PipelineEngine._exec_send_activations, ["self._send_tensor_meta(outputs, self.next_s"]),
        (PipelineEngine._exec_recv_activations, ["= self._recv_tensor_meta(self.prev_stage)"]),
    ],
    "pipeline.py": [
        (PipelineEngine.__init__, ["'pipe_partitioned'", "'grad_partitioned'"]),
        (PipelineEngine._exec_schedule, ["num_pipe_buffers()", "for step_cmds in pipe_schedule"]),
        (PipelineEngine._exec_forward_pass, ["self._compute_loss", "self.total_loss"]),
        (PipelineEngine._exec_reduce_grads, ["self.pipeline_enable_backward_allreduce"]),
        (PipelineEngine._reserve_pipe_buffers, ["self.pipe_buffers[key]"]),
    ],
    "accumulation.py": [
        (DeepSpeedZeroOptimizer.copy_grads_in_partition, ["async_accumulate_grad_in_cpu_via_gpu("]),
        (DeepSpeedZeroOptimizer._get_cpu_offload_accumulator_slice, ["accumulated_grads_in_cpu["]),
    ],
    "guarded_update.py": [
        (utils.CheckOverflow.has_overflow, ["self.has_overflow_serial(params)"]),
        (PipelineEngine._exec_optimizer_step, ["self._take_model_step("]),
        (DeepSpeedEngine.step, ["self._take_model_step("]),
        (DeepSpeedEngine._take_model_step, ["self.clip_fp32_gradients()"]),
        (DeepSpeedZeroOptimizer.get_grad_norm_direct, MARKS),
        (DeepSpeedZeroOptimizer.get_gradient_for_reduction, ["use_grad_accum_attribute"]),
        (BF16_Optimizer.get_grads_for_norm, MARKS),
        (BF16_Optimizer._update_hp_grad, ["fp32_groups_gradients[", "fp32_groups_has_gradients["]),
        (DeepSpeedZeroOptimizer._fill_param_grad_accum_attribute, ["param.grad_accum.add_("]),
        (FP16_UnfusedOptimizer.step, ["get_weight_norm(grads_for_norm"]),
        (utils.get_weight_norm, MARKS),
    ],
}


@pytest.mark.parametrize("ours", RELIED_ON)
def test_deepspeed_still_has_what_is_patched(ours):
    for function, fragments in RELIED_ON[ours]:
        source = inspect.getsource(function)
        for fragment in fragments:
            assert fragment in source, (
                f"DeepSpeed's {function.__qualname__} no longer has `{fragment}`. "
                f"Revise distributed/deepspeed/{ours}."
            )


def test_deepspeed_still_leaves_the_loss_scale_to_us_without_zero():
    source = inspect.getsource(DeepSpeedEngine.backward)
    advice = "DeepSpeed may now scale fp16 losses without ZeRO. Revise guarded_update.py."
    assert "self.optimizer.backward(" not in source, advice
    assert not hasattr(FP16_UnfusedOptimizer, "scale_if_loss"), advice


def test_the_schedule_still_ends_with_ties_then_reduction_then_the_step():
    commands = [type(c) for step in schedule.TrainSchedule(3, 2, 0).steps() for c in step]
    assert commands[-3:] == [schedule.ReduceTiedGrads, schedule.ReduceGrads, schedule.OptimizerStep]


def test_deepspeed_numbers_ranks_as_the_grid_does():
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=3, num_dp=4)
    for rank in range(24):
        grid, coordinates = Grid(rank, 2, 4, 3), topology.get_coord(rank)
        assert (grid.stage, grid.data_rank, grid.tensor_rank) == tuple(coordinates)


def test_a_header_holds_a_size_past_two_to_the_31_and_stays_on_the_host(monkeypatch):
    wire = []
    monkeypatch.setattr(dist, "isend", lambda tensor, *where: wire.append(tensor))
    monkeypatch.setattr(dist, "recv", lambda tensor, *where: tensor.copy_(wire.pop()))
    engine = SimpleNamespace(
        DTYPE_TO_ID=PipelineEngine.DTYPE_TO_ID,
        ID_TO_DTYPE=PipelineEngine.ID_TO_DTYPE,
        device="meta",
    )
    Headers(engine, Grid(stages=2))
    engine._send_tensor_meta(torch.empty(2**31 + 7, dtype=torch.bfloat16, device="meta"), 1)
    assert wire[0].is_cpu
    buffer = engine._recv_tensor_meta(0)
    assert (buffer.shape, buffer.dtype, buffer.is_meta) == ((2**31 + 7,), torch.bfloat16, True)
