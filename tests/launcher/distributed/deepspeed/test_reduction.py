"""reduction.py sets private attributes, which would do nothing if DeepSpeed renamed them."""

import ast
import inspect

import pytest
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stages1And2

ADVICE = "This DeepSpeed has moved what distributed/deepspeed/reduction.py relies on. Adapt it."


@pytest.mark.parametrize(
    ("owner", "method", "names"),
    [
        (DeepSpeedEngine, "_backward_epilogue", ["enable_backward_allreduce"]),
        (Stages1And2, "create_gradient_handling_hooks", ["_grad_acc_hooks"]),
        (Stages1And2, "scaled_global_norm", ["averaged_gradients", "params_in_partition"]),
        (Stages1And2, "step", ["_get_preflattened_grad_partition", "cpu_offload"]),
        (Stages1And2, "complete_grad_norm_calculation_for_cpu_offload", ["norm_for_param_grads"]),
        (Stage3, "create_reduce_and_remove_grad_hooks", ["_grad_acc_hooks", "_leaf_module_hooks"]),
        (Stage3, "_pre_step", ["_fill_missing_grad_partitions", "ipg_buckets"]),
        (Stage3, "_get_norm_groups", ["averaged_gradients", "offload_optimizer", "fp16_groups"]),
        (Stage3, "_local_grad_norm_squared", ["norm_for_param_grads"]),
        (Stage3, "_setup_for_real_optimizer", ["__param_id_to_grad_partition"]),
        (Stage3, "has_overflow", ["grad_partitions_flat_buffers"]),
    ],
)
def test_deepspeed_still_uses_the_parts_that_are_taken_over(owner, method, names):
    # DeepSpeed's decorators hide a method's own source.
    nodes = ast.walk(ast.parse(inspect.getsource(inspect.getmodule(owner))))
    found = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == method]
    used = {n.attr for node in found for n in ast.walk(node) if isinstance(n, ast.Attribute)}
    assert set(names) <= used, ADVICE
