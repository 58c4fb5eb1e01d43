"""Which route a run's attention takes, and that each follows the plain loop."""

from dataclasses import replace

import pytest

import isotrain
from isotrain.compose.compose import compose
from isotrain.model.description import describe
from isotrain.model.skeleton import build_skeleton
from isotrain.preflight.facts import model_facts
from isotrain.preflight.probes import attention_route
from isotrain.preflight.probes.row_isolation import probe_model
from support.faults import local_plugin
from support.gpu_path import VARLEN
from support.reference import assert_follows
from support.splits import layout, meanings_in, reference, train

JOINED = ["train.micro_batch=4", "plugins.unpad.enabled=true"]


@pytest.fixture(scope="module")
def meaning_of(tmp_path_factory):
    return meanings_in(tmp_path_factory.mktemp("inputs"))


@pytest.mark.soft_gpu
@pytest.mark.usefixtures("fp32_flash")
def test_varlen_follows_the_plain_loop_with_several_batches_in_flight(meaning_of, tmp_path):
    meaning = meaning_of("mistral")
    more = ["plugins.recompute.enabled=true", "train.micro_batch=2", *VARLEN]
    run = train(meaning, tmp_path, *layout(pipeline=2, tensor=2), *more)
    assert run.summary["layout"]["attention"] == "varlen"
    assert_follows(run.dir, reference(meaning))


def test_a_plugin_that_may_read_masks_still_gets_tensors(meaning_of, tmp_path):
    body = """
        @hookimpl
        def before_training(run):
            def read(layer, args, kwargs):
                run.state("reader")["seen"] = kwargs["attention_mask"].dim()

            run.model.model.layers[1].register_forward_pre_hook(read, with_kwargs=True)

        @hookimpl
        def report(run):
            return run.state("reader")
    """
    meaning, reader = meaning_of("mistral"), local_plugin(tmp_path, "reader", body)
    run = train(meaning, tmp_path / "run", *JOINED, *reader)
    assert run.summary["layout"]["attention"] == "mask"
    assert run.summary["plugins"]["reader"] == {"seen": 4}
    assert_follows(run.dir, reference(meaning))


def test_a_route_that_was_asked_for_is_refused_where_it_fails(meaning_of, tmp_path):
    with pytest.raises(isotrain.UserError, match=r"packed_attention=varlen cannot work.*Use auto"):
        train(meaning_of("tied"), tmp_path, "train.packed_attention=varlen")


def test_a_gpu_whose_kernel_fails_takes_the_next_route_and_says_why(monkeypatch):
    config = compose(["recipe=tiny", "train.precision=bf16"])
    description = describe(config.model)
    facts = replace(
        model_facts(config, description, build_skeleton(description), "cpu"), device="cuda"
    )

    def check(route, *sizes, **options):
        return isotrain.Check(route, route != "varlen", "it is broken")

    monkeypatch.setattr(attention_route, "check_attention", check)
    chosen = attention_route.choose_attention(probe_model(description), description, config, facts)
    assert chosen.notes(segmented=False) == [
        "Attention takes the by_example route in place of varlen, because on this device it is "
        "broken."
    ]
