"""A narrow gated MLP in one kernel: `(silu(x @ gate.T) * (x @ up.T)) @ down.T`.

Each step takes a slice of the hidden layer, whose two products have an accumulator each. The hidden
values never leave the registers.
"""

from typing import Any

import torch

import tilelang_torch as tlt
import tilelang_torch.language as T


@tlt.jit
def gated_mlp(
    x: Any, gate: Any, up: Any, down: Any, block_m: int = 128, block_h: int = 64, stages: int = 2
) -> Any:
    tokens, hidden = T.dynamic("tokens, hidden")
    width = T.const("width")
    x: T.Tensor((tokens, width), T.bfloat16)
    gate: T.Tensor((hidden, width), T.bfloat16)
    up: T.Tensor((hidden, width), T.bfloat16)
    down: T.Tensor((width, hidden), T.bfloat16)
    out = T.empty((tokens, width), T.bfloat16)

    with T.Kernel(T.ceildiv(tokens, block_m), threads=256) as tile:
        x_tile = T.alloc_shared((block_m, width), T.bfloat16)
        gate_tile = T.alloc_shared((block_h, width), T.bfloat16)
        up_tile = T.alloc_shared((block_h, width), T.bfloat16)
        down_tile = T.alloc_shared((width, block_h), T.bfloat16)
        gates = T.alloc_fragment((block_m, block_h), T.float32)
        values = T.alloc_fragment((block_m, block_h), T.float32)
        gated = T.alloc_fragment((block_m, block_h), T.bfloat16)
        total = T.alloc_fragment((block_m, width), T.float32)

        T.copy(x[tile * block_m, 0], x_tile)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(hidden, block_h), num_stages=stages):
            T.copy(gate[step * block_h, 0], gate_tile)
            T.copy(up[step * block_h, 0], up_tile)
            T.copy(down[0, step * block_h], down_tile)
            T.gemm(x_tile, gate_tile, gates, transpose_B=True, clear_accum=True)
            T.gemm(x_tile, up_tile, values, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(block_m, block_h):
                gates[i, j] *= T.sigmoid(gates[i, j])
                gated[i, j] = gates[i, j] * values[i, j]
            T.gemm(gated, down_tile, total, transpose_B=True)
        T.copy(total, out[tile * block_m, 0])
    return out


def main(device: str) -> tlt.JITKernel:
    x = torch.randn(150, 64, device=device).bfloat16()
    gate, up, down = (torch.randn(3, 200, 64, device=device) / 8).bfloat16()
    down = down.T.contiguous()
    hidden = torch.nn.functional.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T)
    out = gated_mlp(x, gate, up, down)
    torch.testing.assert_close(out.float(), hidden @ down.float().T, atol=2e-2, rtol=2e-2)
    return gated_mlp.compile(x, gate, up, down)


if __name__ == "__main__":
    print(main("cuda" if torch.cuda.is_available() else "cpu"), "matches PyTorch")
