"""A plugin that touches weights is right on a layout, or is refused or found out."""

import pytest
import torch

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.testing import check_layouts, tiny_run
from isotrain.tools.verify.thresholds import watch_thresholds
from isotrain.training.layout_guards import check_optimizer
from support.plugin_packages import HEADER, install, write

PIPELINE = "cluster.devices=2 parallel.pipeline=2"
TENSOR = "cluster.devices=2 parallel.tensor=2"
ZERO_3 = (
    "cluster.devices=2 parallel.zero=3 "
    "deepspeed.zero_optimization.stage3_param_persistence_threshold=0"
)

# It keeps its momentum in shards, and normalises each whole matrix.
NORMALISED = """
from isotrain import Optimizer

@dataclass(frozen=True)
class Normalised(Optimizer):
    moments = 1

    def build(self, groups):
        import torch

        class Momentum(torch.optim.SGD):
            def step(self, closure=None):
                for weight in (w for group in self.param_groups for w in group["params"]):
                    kept = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    kept.mul_(0.9).add_(0 if weight.grad is None else weight.grad)

        return Momentum(groups, self.lr)

    def after_update(self, rate, run):
        for name in run.trained.shapes:
            step = run.trained.whole(name, "momentum")
            step /= step.square().mean(-1, keepdim=True).mean(0).sqrt() + 1e-6
            run.trained.assign(name, run.trained.whole(name) - rate * step)
"""
LOCAL_COPIES = """
@hookimpl
def after_step(run):
    run.state("mine").update({n: p.detach().clone() for n, p in run.model.named_parameters()})

@hookimpl
def save_state(run):
    return {"copies": dict(run.state("mine"))}
"""
FORGETS = """
@hookimpl
def after_update(run):
    run.state("mine")["steps"] = steps = run.state("mine").get("steps", 0) + 1
    name = "model.norm.weight"
    run.trained.assign(name, run.trained.whole(name) + steps / 100)
"""
EXPORTS_A_COUNT = """
@hookimpl
def save_state(run):
    return {"count": len(list(run.model.parameters()))}

@hookimpl
def load_state(state, run):
    run.state("mine").update(state)

@hookimpl
def export_model(model, run):
    model.lm_head.weight.data += run.state("mine")["count"]
"""
NO_STAND_INS = """
@hookimpl
def before_training(run):
    assert [name for name, value in run.model.state_dict().items() if not value.any()] == []
    assert ("lm_head.weight" in dict(run.model.named_parameters())) == (run.grid.stage == 1)
"""


class Stepper(torch.optim.Optimizer):
    def __init__(self, rule, weight=None):
        weight = torch.nn.Parameter(torch.zeros(4, 4)) if weight is None else weight
        super().__init__([weight], {"lr": 0.1})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * self.rule(weight.grad)


@pytest.fixture
def mine(tmp_path):
    return lambda code: f"plugins.mine.file={write(tmp_path / 'mine.py', HEADER + code)}"


@pytest.mark.parametrize(
    "rule",
    [
        lambda g: g / g.norm(),
        lambda g: g @ g.mT @ g,
        lambda g: g / g.norm(dim=0) if g.ndim == 2 else g,
    ],
)
@pytest.mark.parametrize("layout", [ZERO_3, TENSOR, f"{PIPELINE} train.precision=bf16"])
def test_an_optimizer_of_whole_matrices_is_refused_where_it_would_get_pieces(rule, layout):
    check_optimizer(Stepper(rule), compose(PIPELINE.split()))
    with pytest.raises(UserError, match=f"element by element, and with {layout.split()[1]} it"):
        check_optimizer(Stepper(rule), compose(layout.split()))


@pytest.mark.parametrize("rule", [torch.sign, lambda g: g + torch.randn_like(g)])
def test_one_that_works_by_element_is_left_as_it_was(rule):
    optimizer, random_state = Stepper(rule), torch.get_rng_state()
    check_optimizer(optimizer, compose(ZERO_3.split()))
    assert not optimizer.state and not optimizer.param_groups[0]["params"][0].any()
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("rule", "marked"), [(torch.sign, [1]), (torch.tanh, [])])
def test_only_a_weight_on_a_threshold_is_excused(rule, marked):
    weight = torch.nn.Parameter(torch.zeros(4))
    optimizer = Stepper(rule, weight)
    marks = watch_thresholds(optimizer)
    weight.grad = torch.tensor([1.0, 1e-7, 0.0, -1e-3])
    optimizer.step()
    assert marks[weight].nonzero().flatten().tolist() == marked
    assert torch.equal(weight, -0.1 * rule(weight.grad))


@pytest.mark.slow
def test_whole_matrices_are_updated_alike_on_any_layout(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, "normalised", NORMALISED, member=("optimizer", "Normalised"))
    layouts = [ZERO_3, TENSOR, "cluster.devices=4 parallel.pipeline=2 parallel.zero=1"]
    tied = "model.config.tie_word_embeddings=true"
    assert set(check_layouts("optimizer=normalised", tied, layouts=layouts).values()) == {"matches"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [ZERO_3, TENSOR, PIPELINE])
def test_saving_a_ranks_own_parameters_is_refused(mine, layout):
    with pytest.raises(UserError, match="Plugin mine saves a tensor for each parameter"):
        tiny_run(mine(LOCAL_COPIES), *layout.split())


@pytest.mark.slow
def test_a_stage_lists_no_stand_in(mine):
    assert tiny_run(mine(NO_STAND_INS), *PIPELINE.split()).summary["steps"] == 3


@pytest.mark.slow
def test_verify_finds_state_that_a_resume_loses(mine):
    with pytest.raises(AssertionError, match=r"(?s)not when it resumes.*At fault: plugin mine"):
        check_layouts(mine(FORGETS), layouts=["cluster.devices=1"])


@pytest.mark.slow
def test_verify_finds_an_export_that_depends_on_the_layout(mine):
    with pytest.raises(AssertionError, match=r"first differ in: model/, lm_head\.weight"):
        check_layouts(mine(EXPORTS_A_COUNT), layouts=[PIPELINE])
