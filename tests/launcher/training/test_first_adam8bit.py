"""8-bit Adam works a piece at a time, with the result of working on the whole."""

import pytest
import torch
from bitsandbytes import functional

from isotrain.optimization import first_adam8bit as adam8bit

SIZE = 5 * 1024 + 300  # the last piece ends inside a block


def trained(steps=3):
    generator = torch.Generator().manual_seed(0)
    master = torch.randn(SIZE, generator=generator)
    optimizer = adam8bit.AdamW8bit([master], lr=0.1)
    for _ in range(steps):
        master.grad = torch.randn(SIZE, generator=generator)
        optimizer.step()
    return master, optimizer


def test_no_call_gets_more_elements_than_its_count_can_hold(monkeypatch):
    master, whole = trained()
    update, sizes = functional.optimizer_update_8bit_blockwise, []

    def counted(name, gradient, *rest, **options):
        sizes.append(gradient.numel())
        update(name, gradient, *rest, **options)

    monkeypatch.setattr(functional, "optimizer_update_8bit_blockwise", counted)
    monkeypatch.setattr(adam8bit, "_MOST_IN_A_STEP", 1024)
    in_pieces, optimizer = trained()
    assert max(sizes) == 1024 and sum(sizes) == 3 * SIZE
    assert torch.equal(in_pieces, master)
    torch.testing.assert_close(optimizer.state[in_pieces], whole.state[master], atol=0, rtol=0)


@pytest.mark.parametrize("most", [512, 2**22])
def test_state_returns_from_its_stored_form_as_it_was(monkeypatch, most):
    master, optimizer = trained()
    expected = optimizer.portable_state(master)
    monkeypatch.setattr(adam8bit, "_MOST_CONVERTED", most)
    stored, other = optimizer.portable_state(master), adam8bit.AdamW8bit([master])
    other.load_portable_state(master, stored)
    torch.testing.assert_close(
        (stored, other.portable_state(master)), (expected, expected), atol=0, rtol=0
    )


@pytest.mark.gpu
def test_a_save_takes_little_of_a_gpus_memory():
    master = torch.zeros(2**27, device="cuda")
    master.grad, optimizer = torch.ones_like(master), adam8bit.AdamW8bit([master])
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    assert optimizer.portable_state(master)["exp_avg"].is_cpu
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < master.numel()
