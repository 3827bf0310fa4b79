"""A whole layer of experts as a case, against transformers' own on PyTorch's `grouped_mm`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from contest import OURS, CallCase, Contest, Entry, Setting
from torch import Tensor

from tilelang_torch._base import accuracy
from tilelang_torch._families.experts.formulas import plain_experts

CHECKED_TOKENS = 256  # By the accuracy rule. The rival's results confirm all the rest.


@dataclass(frozen=True)
class ExpertCase(CallCase):
    """A router with random scores chooses. The layer is Qwen3's, or gpt-oss's."""

    tokens: int
    size: int
    width: int
    experts: int
    chosen: int
    is_gpt_oss: bool = False
    trains: bool = False

    @property
    def label(self) -> str:
        shape = self.tokens, self.size, self.width, self.experts, self.chosen
        return f"{'gpt-oss ' * self.is_gpt_oss}{shape}{' training' * self.trains}"

    def tiny(self) -> "ExpertCase":
        return replace(self, tokens=20, size=32, width=16, experts=4, chosen=2)

    def module(self, setting: Setting) -> Any:
        from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
        from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

        layers: Any = (
            (gpt_oss.GptOssExperts, vars(gpt_oss)["GptOssConfig"])
            if self.is_gpt_oss
            else (qwen.Qwen3MoeExperts, vars(qwen)["Qwen3MoeConfig"])
        )
        sizes = {"intermediate_size": self.width, "moe_intermediate_size": self.width}
        counts = {"num_local_experts": self.experts, "num_experts": self.experts}
        with torch.device("meta"):
            module = layers[0](layers[1](hidden_size=self.size, **sizes, **counts))
        for name, empty in list(module.named_parameters()):
            values = setting.randn(*empty.shape) / self.size**0.5
            setattr(module, name, torch.nn.Parameter(values, self.trains))
        return module

    def contest(self, setting: Setting) -> Contest:
        module = self.module(setting)
        x, change = setting.randn(2, self.tokens, self.size)
        scores, index = setting.randn(self.tokens, self.experts).float().topk(self.chosen)
        weights = scores.softmax(-1).to(x.dtype)

        def run(implementation: str) -> list[Tensor]:
            module.config._experts_implementation = implementation
            inputs = [each.detach().requires_grad_(self.trains) for each in (x, weights)]
            out = module(inputs[0], index, inputs[1])
            if not self.trains:
                return [out]
            return [out, *torch.autograd.grad(out, [*inputs, *module.parameters()], change)]

        def enter(implementation: str) -> Entry:
            def results() -> list[Tensor]:
                """One row of the weights' gradient may be all rounding error. The rival adds up a
                bias's in 16 bits, which confirms nothing."""
                found = [x for x in run(implementation) if x.dim() > 2 or len(x) == self.tokens]
                return [each.view(1, -1) if each.shape == index.shape else each for each in found]

            return Entry(partial(run, implementation), results)

        @torch.no_grad()
        def check(results: Sequence[Tensor]) -> object:
            tensors = [module.gate_up_proj.mT, module.down_proj.mT]
            gate: dict[str, Any] = {}
            if self.is_gpt_oss:
                tensors = [module.gate_up_proj, module.down_proj]
                tensors += [module.gate_up_proj_bias, module.down_proj_bias]
                gate = {"interleaved": True, "alpha": 1.702, "limit": 7.0, "offset": 1.0}
            out, *inputs = (each[-CHECKED_TOKENS:] for each in (results[0], x, index, weights))
            return accuracy.check(out, plain_experts, *inputs, *tensors, **gate)

        entrants = {OURS: partial(enter, "tilelang"), "grouped_mm": partial(enter, "grouped_mm")}
        work = 6 * index.numel() * self.size * self.width * (3 if self.trains else 1)
        return Contest(entrants, check, work, counts_memory=True)
