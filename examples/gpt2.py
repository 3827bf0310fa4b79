"""GPT-2 generates text, with every attention and matrix product on tilelang_torch's kernels.

    python examples/gpt2.py "The history of the compiler began"

It needs `transformers`, and downloads openai-community/gpt2 (550 MB) on its first run.
"""

import argparse
import time
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.pytorch_utils import Conv1D

import tilelang_torch as tlt

MODEL = "openai-community/gpt2"


def use_our_kernels(model: Any) -> None:
    """Changes a GPT-2 in place. Move it to its device and dtype first."""
    model.set_attn_implementation("tilelang")
    for module in model.modules():
        if isinstance(module, Conv1D | torch.nn.Linear):
            weight = module.weight if isinstance(module, Conv1D) else module.weight.T
            product = partial(torch.ops.tilelang.gemm, b=weight, bias=module.bias)
            module.forward = product  # type: ignore[method-assign]


@torch.inference_mode()
def generate(model: Any, prompt: Tensor, count: int) -> list[int]:
    """The `count` likeliest tokens after a prompt of shape (1, length), one at a time."""
    text = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
        pad_token_id=model.config.eos_token_id,
    )
    tokens: list[int] = text[0, prompt.shape[1] :].tolist()
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description="GPT-2 on tilelang_torch's kernels.")
    parser.add_argument("prompt", nargs="?", default="The history of the compiler began")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if not arguments.prompt or arguments.tokens < 1:
        parser.error("give a prompt that is not empty, and at least one token")

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(arguments.device).eval()
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(arguments.device)

    def timed(name: str) -> list[int]:
        generate(model, prompt, 2)  # Compiles, and brings the weights into memory.
        start = time.perf_counter()
        tokens = generate(model, prompt, arguments.tokens)
        print(f"{name}: {len(tokens) / (time.perf_counter() - start):.1f} tokens a second")
        return tokens

    expected = timed("PyTorch")
    use_our_kernels(model)
    tokens = timed("tilelang_torch")
    print(f"\n{arguments.prompt}{tokenizer.decode(tokens)}\n")
    print("The tokens", "equal" if tokens == expected else "differ from", "PyTorch's.", tlt.stats())


if __name__ == "__main__":
    main()
