"""The private parts of DeepSpeed that the engine leans on. A new DeepSpeed may move them."""

import inspect

import deepspeed
import pytest
from deepspeed.comm.torch import build_shm_op
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaleConfig
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.muon import original_muon
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

USES = {
    "backend.py": {
        build_shm_op: ["__compatible_ops__.get("],
        original_muon: ["@compiler.compile()"],
    },
    "engine.py": {
        deepspeed.DeepSpeedEngine: [
            "self.buffered_allreduce_fallback(grads=grads, elements_per_buffer=",
            "def buffered_allreduce_fallback(self, grads=None, elements_per_buffer=",
        ],
        PartitionedParameterCoordinator: ["and not param.ds_active_sub_modules"],
    },
    "zero3.py": {deepspeed.zero.Init: ["def _convert_to_deepspeed_param", "param.partition = "]},
    "guarded_update.py": {
        deepspeed.DeepSpeedEngine: [
            "self._take_model_step(",
            "self.clip_fp32_gradients()",
            "self.basic_optimizer = ",
            "self.optimizer._global_grad_norm",
            "overflow = self.optimizer.overflow",
            "if self.enable_backward_allreduce",
        ],
        FP16_UnfusedOptimizer: [
            "self.loss_scale_config = ",
            "self.fp32_groups = ",
            "def _update_scale(self, skip)",
        ],
    },
    "state.py": {
        FP16_UnfusedOptimizer: ["self.fp16_groups = "],
        BF16_Optimizer: ["self.bf16_groups = ", "def update_lp_params"],
        DeepSpeedZeroOptimizer: ["self.bit16_groups = ", "def update_lp_params", "._hp_mapping"],
        DeepSpeedZeroOptimizer_Stage3: [
            "self.grad_position[",
            "self.fp32_partitioned_groups_flat = ",
            "def _reassign_or_swap_out_partitioned_parameters",
            "def _partition_all_parameters",
        ],
        DynamicLossScaler: ["self.cur_scale", "self.min_scale", "self.last_overflow_iter"],
        LossScaleConfig: ["cur_scale", "min_loss_scale", "last_overflow_iter"],
    },
}


@pytest.mark.parametrize("user", USES)
def test_deepspeed_still_has_what_we_use(user):
    for owner, parts in USES[user].items():
        source = inspect.getsource(owner)
        moved = [part for part in parts if part not in source]
        assert not moved, f"{owner.__name__} has lost {moved}: update distributed/deepspeed/{user}"
