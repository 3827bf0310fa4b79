"""A language model answers many prompts at once, from a paged cache, with continuous batching.

    python examples/continuous_batching.py "The history of the compiler began" "A tile is"

Each step packs a chunk of a new prompt beside the latest token of every running request, and a
finished request gives its pages to the next. It needs `transformers`, and downloads
openai-community/gpt2 (550 MB) on its first run.
"""

import argparse
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor

import tilelang_torch as tlt

MODEL = "openai-community/gpt2"
PROMPTS = "The history of the compiler began", "A tile is", "Once upon a time, in a small town,"


@dataclass
class Request:
    tokens: list[int]
    end: int  # The length at which it is finished.
    cached: int = 0  # Of its tokens, those whose keys are in the cache.
    pages: list[int] = field(default_factory=list)


@dataclass
class Step:
    """What each layer's attention needs to know of a packed batch."""

    slots: Tensor  # Of the new tokens, among all pages.
    query_offsets: Tensor
    key_offsets: Tensor
    longest: int
    table: Tensor


class Server:
    def __init__(self, model: Any, pages: int = 64, page_size: int = 16, budget: int = 64) -> None:
        """A step takes at most `budget` tokens."""
        self.model, self.pages, self.page_size, self.budget = model, pages, page_size, budget
        self.caches: dict[int, list[Tensor]] = {}
        transformers.AttentionInterface.register("served", self.attend)

    def attend(self, layer: Any, *tensors: Any, scaling: float, **_: Any) -> tuple[Tensor, None]:
        q, *new = (each[0].transpose(0, 1) for each in tensors[:3])
        if layer.layer_idx not in self.caches:
            shapes = ((self.pages, self.page_size, *each.shape[1:]) for each in new)
            self.caches[layer.layer_idx] = [q.new_empty(shape) for shape in shapes]
        (k, v), step = self.caches[layer.layer_idx], self.step
        for cache, tokens in zip((k, v), new, strict=True):
            cache.flatten(0, 1)[step.slots] = tokens
        lengths = step.query_offsets, step.key_offsets, step.longest, 0
        options: Any = {"softmax_scale": scaling, "causal": True, "block_table": step.table}
        return tlt.flash_attn_varlen_func(q, k, v, *lengths, **options)[None], None

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)

    def advance(self, running: list[Request]) -> None:
        """One forward pass. Older requests go first, so their decoding never waits for a prompt."""
        chunks, left = [], self.budget
        for request in running:
            count = min(len(request.tokens) - request.cached, left)
            chunks.append(range(request.cached, request.cached + count))
            left -= count
        places = [(each, i) for each, chunk in zip(running, chunks, strict=True) for i in chunk]
        ends, size = list(accumulate(map(len, chunks))), self.page_size
        widest = max(len(each.pages) for each in running)
        self.step = Step(
            slots=self.integers([each.pages[i // size] * size + i % size for each, i in places]),
            query_offsets=self.integers([0, *ends]),
            key_offsets=self.integers([0, *accumulate(chunk.stop for chunk in chunks)]),
            longest=max(map(len, chunks)),
            table=self.integers([(each.pages + [-1] * widest)[:widest] for each in running]),
        )
        logits = self.model(
            input_ids=self.integers([[each.tokens[i] for each, i in places]]),
            position_ids=self.integers([[i for _, i in places]]),
            logits_to_keep=self.integers(ends) - 1,
            use_cache=False,
        ).logits
        for request, chunk, best in zip(
            running, chunks, logits[0].argmax(-1).tolist(), strict=True
        ):
            request.cached = chunk.stop
            if request.cached == len(request.tokens):
                request.tokens.append(best)

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        """The `count` likeliest tokens after each prompt."""
        requests = [Request(list(prompt), len(prompt) + count) for prompt in prompts]
        if any(not each.tokens or each.end > self.pages * self.page_size for each in requests):
            raise ValueError("A prompt is empty, or needs more pages than there are.")
        waiting, free = deque(requests), list(range(self.pages))
        running: list[Request] = []
        self.model.set_attn_implementation("served")
        while waiting or running:
            while waiting and (needed := tlt.cdiv(waiting[0].end, self.page_size)) <= len(free):
                running.append(waiting.popleft())
                running[-1].pages = [free.pop() for _ in range(needed)]
            self.advance(running)
            free += [
                page for each in running if len(each.tokens) == each.end for page in each.pages
            ]
            running = [each for each in running if len(each.tokens) < each.end]
        return [each.tokens[-count:] for each in requests]


def one_by_one(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """What transformers gives on its own."""
    model.set_attn_implementation("eager")
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    inputs = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    return [model.generate(each, **options)[0, -count:].tolist() for each in inputs]


def main() -> None:
    parser = argparse.ArgumentParser(description="Continuous batching over a paged cache.")
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if not all(arguments.prompts) or arguments.tokens < 1:
        parser.error("give prompts that are not empty, and at least one token")

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(arguments.device).eval()
    prompts = tokenizer(list(arguments.prompts)).input_ids
    answers = Server(model).generate(prompts, arguments.tokens)
    for prompt, answer in zip(prompts, answers, strict=True):
        print(repr(tokenizer.decode(prompt + answer)))
    expected = one_by_one(model, prompts, arguments.tokens)
    print("The tokens", "equal" if answers == expected else "differ from", "transformers'.")


if __name__ == "__main__":
    main()
