"""Makes `experts_implementation="tilelang"` known to Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor

from ..._base.imports import after_import
from ..._families.experts.operators import experts as fused_layer
from ..._families.gemm.operators import grouped_gemm
from .gates import gate_of
from .models import NAME


def experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (getattr(module, name) for name in (first, "down_proj"))
    matrices = (up, down) if module.is_transposed else (up.mT, down.mT)
    biases = [
        getattr(module, f"{name}_bias") if module.has_bias else None
        for name in (first, "down_proj")
    ]
    arguments = hidden_states.to(up.dtype), top_k_index, top_k_weights, *matrices, *biases
    gate = None if getattr(module, "has_post_expert_norm", False) else gate_of(module)
    out: Tensor = _in_parts(module, *arguments) if gate is None else fused_layer(*arguments, *gate)
    return out.to(hidden_states.dtype)


def _in_parts(module: Any, *arguments: Any) -> Tensor:
    """Our grouped products, around the model's own gate and norm."""
    x, index, weights, up, down, up_bias, down_bias = arguments
    owners, order = index.flatten().sort(stable=True)
    torch._assert_async((owners >= 0).all(), "experts: index has a negative expert.")
    numbers = torch.arange(len(up), dtype=owners.dtype, device=owners.device)
    offs = torch.searchsorted(owners, numbers, right=True, out_int32=True)
    owners = owners.clamp(max=len(up) - 1)

    def product(rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        result: Tensor = grouped_gemm(rows, matrices, offs)
        return result if bias is None else result + bias[owners].to(result.dtype)

    gate = module._apply_gate if module.has_gate else module.act_fn
    hidden = gate(product(x[order // index.shape[1]], up, up_bias))
    results = product(hidden.to(x.dtype), down, down_bias)
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results, owners)
    by_token = torch.empty_like(results).index_copy(0, order, results).unflatten(0, index.shape)
    shares = weights.where(index < len(up), 0)
    return torch.sum(by_token * shares[..., None], 1)


after_import(
    "transformers.integrations.moe", lambda moe: moe.ExpertsInterface.register(NAME, experts)
)
