"""What each coordinate of the grid holds. No process group is needed to tell."""

from collections import defaultdict

import pytest
import torch
from torch import nn

from isotrain import UserError
from isotrain.distributed.splits.collectives import RankGroup
from isotrain.distributed.splits.cut import cut_model
from isotrain.distributed.splits.pipeline_partition import stage_ranges
from isotrain.runtime.grid import Grid
from support.splits import skeleton


def cut(model, grid, added=()):
    own_layers = stage_ranges(model, grid.stages)[grid.stage] if grid.stages > 1 else None
    return cut_model(model, RankGroup.of(grid), own_layers=own_layers, added=added)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("stages", "tensor"), [(3, 1), (1, 2), (2, 2)])
def test_primary_parameters_cover_every_weight_once(stages, tensor, tied):
    sizes = {"tie_word_embeddings": tied, "intermediate_size": 71, "attention_bias": True}
    whole = dict(skeleton("qwen3", **sizes)[0].named_parameters())
    times = {name: torch.zeros(parameter.shape) for name, parameter in whole.items()}
    stages_of = defaultdict(set)
    for rank in range(stages * tensor):
        grid, model = Grid(rank, stages, 1, tensor), skeleton("qwen3", **sizes)[0]
        local_parameters = cut(model, grid).local_parameters
        for local in local_parameters:
            assert local.parameter.shape == local.part_of(whole[local.name]).shape
            local.part_of(times[local.name]).add_(local.primary)
            stages_of[local.name].add(grid.stage)
        others = set(model.parameters()) - {local.parameter for local in local_parameters}
        assert all(other.untyped_storage().nbytes() == 4 for other in others)
        matrices = [local for local in local_parameters if len(local.shape) == 2]
        assert all(bool(local.cut) == (tensor > 1) for local in matrices)
    assert all(count.eq(1).all() for count in times.values())
    on_several = {name: found for name, found in stages_of.items() if len(found) > 1}
    ends = {"model.embed_tokens.weight": {0, stages - 1}}
    assert on_several == (ends if tied and stages > 1 else {})


def test_weights_outside_the_layers_go_where_they_are_used():
    # OPT registers its last norm and projection ahead of its layers.
    sizes = {"hidden_size": 32, "word_embed_proj_dim": 16, "num_attention_heads": 4}
    outer = []
    for rank in range(2):
        local_parameters = cut(skeleton("opt", **sizes)[0], Grid(rank, 2)).local_parameters
        outer.append({local.name.split(".")[2] for local in local_parameters} - {"layers"})
    assert outer == [
        {"embed_tokens", "embed_positions", "project_in"},
        {"embed_tokens", "final_layer_norm", "project_out"},
    ]


def test_the_rank_that_saves_buffers_keeps_those_of_every_stage():
    model, _ = skeleton("llama")
    model.model.layers[3].mlp.register_buffer("routing_bias", torch.arange(3.0))
    cut(model, Grid(0, 2))
    assert model.get_buffer("model.layers.3.mlp.routing_bias").tolist() == [0, 1, 2]


def test_a_stage_says_why_it_cannot_be_called_like_a_model():
    model, _ = skeleton("llama")
    cut(model, Grid(0, 2))
    with pytest.raises(RuntimeError, match="holds only layers 0 to 1"):
        model(input_ids=torch.ones(1, 2, dtype=torch.long))


def test_a_weight_that_two_layers_share_is_refused():
    model, _ = skeleton("llama")
    model.model.layers[3].mlp = model.model.layers[0].mlp
    with pytest.raises(UserError, match=r"layers\.0\.mlp\.gate_proj\.weight belongs to more"):
        cut(model, Grid(0, 2))


def test_a_replaced_layer_in_a_split_module_is_refused():
    model, _ = skeleton("llama")
    mlp = model.model.layers[1].mlp
    mlp.down_proj = nn.Sequential(mlp.down_proj, nn.Tanh())
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.down_proj is a Sequential"):
        cut(model, Grid(tensor_ranks=2))


def test_a_new_parameter_in_a_split_module_is_refused():
    model, _ = skeleton("llama")
    gain = model.model.layers[1].mlp.gain = nn.Parameter(torch.ones(1))
    with pytest.raises(UserError, match=r"A plugin added model\.layers\.1\.mlp\.gain"):
        cut(model, Grid(tensor_ranks=2), added={gain})


def test_a_changed_output_layer_stays_whole_with_the_embedding_tied_to_it():
    model, _ = skeleton("llama", tie_word_embeddings=True)
    model.lm_head.extra = nn.Parameter(torch.ones(3, 32))
    cuts = {local.name: local.cut for local in cut(model, Grid(tensor_ranks=2)).local_parameters}
    assert cuts["model.embed_tokens.weight"] is cuts["lm_head.extra"] is None
