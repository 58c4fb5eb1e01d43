"""Lion (Chen et al., 2023), which steps by the sign of its momentum."""

from dataclasses import dataclass

from isotrain import Optimizer, option


@dataclass(frozen=True)
class Lion(Optimizer):
    betas: tuple[float, float] = option(
        (0.9, 0.99), "The momentum's share in a step, and in the next momentum.", minimum=0, below=1
    )

    moments = 1

    def build(self, groups):
        import torch  # Checking a config should not wait for torch.

        step_beta, momentum_beta = self.betas

        class LionSteps(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, closure=None):
                for group in self.param_groups:
                    for weight in group["params"]:
                        if weight.grad is None:
                            continue
                        state = self.state[weight]
                        if not state:
                            state["momentum"] = torch.zeros_like(weight)
                        direction = weight.grad.lerp(state["momentum"], step_beta).sign_()
                        direction.add_(weight, alpha=group["weight_decay"])
                        weight.sub_(direction, alpha=group["lr"])
                        state["momentum"].lerp_(weight.grad, 1 - momentum_beta)

        return LionSteps(groups, {"lr": self.lr, "weight_decay": self.weight_decay})
