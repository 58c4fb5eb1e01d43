import torch
from isotrain_lion import Lion

from isotrain.testing import check_layouts


def test_two_steps_by_hand():
    weight = torch.nn.Parameter(torch.tensor([1.0, 1.0]))
    optimizer = Lion(lr=0.1, weight_decay=0.5, betas=(0.9, 0.5)).build([{"params": [weight]}])
    for gradient in ([2.0, -2.0], [-1.0, 20.0]):
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    # The signs are (+, -) and then (+, +), and each step first takes 5% off.
    torch.testing.assert_close(weight.detach(), torch.tensor([0.7075, 0.8975]))


def test_the_layout_does_not_change_the_result():
    assert set(check_layouts("optimizer=lion").values()) == {"matches"}
