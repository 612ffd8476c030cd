"""AdamW that keeps its two moments in bf16, which saves a quarter of what training must hold."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTS = ("exp_avg", "exp_avg_sq")
# With a longer memory, a step's decay would be too near the 1 in 256 that bf16 rounds away.
HIGHEST_BETA = 0.98
SLICE = 2**20  # values that are widened at a time


class LeanAdamW(torch.optim.AdamW):
    """Each step is torch's own, in fp32. Only what it keeps for the next one is rounded."""

    def __init__(self, weights: Any, **settings: Any) -> None:
        super().__init__(weights, fused=True, **settings)  # as torch's own, which may resume it
        self._step_supports_amp_scaling = False  # so the loss scaler unscales, and skips overflows

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[weight]):
            state["step"] = torch.zeros(())
            state.update({name: torch.zeros_like(weight, dtype=torch.bfloat16) for name in MOMENTS})
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
        settings["beta1"], settings["beta2"] = group["betas"]
        tensors = weight, gradient, *(state[name] for name in MOMENTS)
        for part, grad, first, second in zip(
            *(t.view(-1).split(SLICE) for t in tensors), strict=True
        ):
            mean, square = first.float(), second.float()
            step = state["step"].to(weight.device, copy=True)  # which each call counts up
            adamw(
                [part], [grad], [mean], [square], [], [step], fused=True, amsgrad=False, **settings
            )
            first.copy_(mean)
            second.copy_(square)
        state["step"] += 1

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Without widening all the moments on the way, as torch would."""
        super().load_state_dict(state_dict | {"state": {}})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for index, saved in state_dict["state"].items():
            weight = weights[index]
            moments = {name: saved[name].to(weight.device, torch.bfloat16) for name in MOMENTS}
            self.state[weight] = saved | moments
