"""A transformers model's whole training step or generation, stock and on our kernels."""

import multiprocessing
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any, Literal

import torch
from contest import Row, Setting, comparison, peak_bytes, summary_of
from torch import Tensor

import tilelang_torch as tlt
from tilelang_torch._base import accuracy, timing

STOCK, ENABLED, NAMED, BACKEND = "stock", "enable()", "tilelang", "backend"
STEPS_A_ROUND = 3
SAMPLES = 4096  # Of each tensor, for comparing results.
TOLERANCE = 32  # Epsilons. Rounding alone sends some of a mixture's tokens to other experts.
TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
    "vocab_size": 64,
    "image_size": 32,
}


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str
    sizes: Mapping[str, Any]
    head: Literal["CausalLM", "MaskedLM", "ImageClassification"] = "CausalLM"
    stock_attention: str = "sdpa"


@dataclass(frozen=True)
class ModelCase:
    architecture: Architecture
    batch: int
    length: int = 0  # An image's follows from the architecture.
    rows: Literal["", "padded", "packed"] = ""
    new_tokens: int = 0  # With any it generates, and otherwise it trains.
    compiled: bool = False

    @property
    def label(self) -> str:
        sizes = f"{self.batch} x {self.length}" if self.length else f"{self.batch} images"
        more = f" + {self.new_tokens}" if self.new_tokens else ""
        return f"{self.architecture.name} {sizes}{more} {self.rows}".strip()

    def tiny(self) -> "ModelCase":
        sizes = {name: TINY.get(name, size) for name, size in self.architecture.sizes.items()}
        sizes["initializer_range"] = 0.2  # So that attention matters as much as at a real width.
        small = replace(self.architecture, sizes=sizes)
        batch, length, new_tokens = (
            min(self.batch, 2),
            min(self.length, 24),
            min(self.new_tokens, 3),
        )
        return replace(self, architecture=small, batch=batch, length=length, new_tokens=new_tokens)

    def variants(self, setting: Setting) -> list[str]:
        """`enable()` changes nothing in a model that does not call SDPA."""
        calls_sdpa = self.architecture.stock_attention == "sdpa"
        ours = [ENABLED] * calls_sdpa + [NAMED] + [BACKEND] * self.compiled
        return [STOCK, *(name for name in ours if name not in setting.without)]

    def compilations(self, setting: Setting) -> list[timing.Call]:
        names = self.variants(setting) if self.compiled else [NAMED]
        return [partial(compile_variant, self, name, setting) for name in names]

    def measure(self, setting: Setting) -> list[Row]:
        """Each switch of `enable()` discards compiled code, so such variants get a process each."""
        names = self.variants(setting)
        with ExitStack() as stack:
            variants: dict[str, Any] = {
                name: stack.enter_context(closing(Elsewhere(self, name, setting)))
                if self.compiled
                else Variant(self, name, setting)
                for name in names
            }
            results = {name: torch.tensor(each.results()) for name, each in variants.items()}
            for name in names[1:]:
                error = float((results[name] - results[STOCK]).norm() / results[STOCK].norm())
                if not error <= TOLERANCE * accuracy.precision_of(setting.dtype):
                    raise AssertionError(f"the results of {name} are {error:.2g} from stock's")
            peaks = {name: each.peak() for name, each in variants.items()}
            timers = {name: each.seconds for name, each in variants.items()}
            seconds = timing.medians(timers, setting.rounds)

        def row(name: str) -> Row:
            work, unit = (self.new_tokens, "tokens/s") if self.new_tokens else (1, "items/s")
            rates = {each: self.batch * work / seconds[each] for each in (name, STOCK)}
            return comparison(self.label, name, rates, unit, {n: peaks[n] for n in rates}, {})

        return [row(name) for name in names[1:]]


class Variant:
    """One way to run a case. Each has the same weights and inputs."""

    def __init__(self, case: ModelCase, name: str, setting: Setting) -> None:
        self.case, self.name, self.setting = case, name, setting
        torch.manual_seed(0)
        attention = NAMED if name == NAMED else case.architecture.stock_attention
        self.model = random_model(case.architecture, attention, setting).train(not case.new_tokens)
        self.inputs = random_inputs(case, setting)
        self.backend = "tilelang" if name == BACKEND else "inductor"
        self.cache: Any = None
        self.forward: Callable[..., Any] = self.model
        if case.compiled and not case.new_tokens:
            self.forward = torch.compile(self.model, backend=self.backend)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6, fused=True)
        if case.compiled and name == ENABLED:
            tlt.enable()  # For the rest of its process.

    def entered(self) -> AbstractContextManager[None]:
        return tlt.enabled() if self.name == ENABLED and not self.case.compiled else nullcontext()

    def generate(self, **options: Any) -> Any:
        import transformers

        if self.case.compiled:  # `generate` compiles the decoding step, into a CUDA graph.
            compilation = transformers.CompileConfig(backend=self.backend)
            compilation._compile_all_devices = True
            if self.cache is None:  # A new one would need a new graph.
                slots = self.case.length + self.case.new_tokens
                self.cache = transformers.StaticCache(self.model.config, max_cache_len=slots)
            self.cache.reset()
            options |= {"past_key_values": self.cache, "compile_config": compilation}
        options |= {"max_new_tokens": self.case.new_tokens, "do_sample": False}
        return self.model.generate(**self.inputs, **options)

    def step(self) -> None:
        if self.case.new_tokens:
            self.generate()
        else:
            self.forward(**self.inputs).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        if self.setting.on_gpu:
            torch.cuda.synchronize()

    def results(self) -> list[float]:
        """Samples of the matrices' gradients, or of the logits after a dictated continuation."""
        before = tlt.stats()
        with self.entered():
            if self.case.new_tokens:
                tensors = self.generate(
                    prefix_allowed_tokens_fn=lambda item, tokens: [len(tokens) % 50],
                    output_logits=True,
                    return_dict_in_generate=True,
                ).logits
            else:
                self.forward(**self.inputs).loss.backward()
                tensors = [each.grad for each in self.model.parameters() if each.dim() > 1]
                self.optimizer.zero_grad()
        launches = tlt.stats().launches - before.launches
        if self.name != BACKEND and (launches > 0) != (self.name != STOCK):
            raise AssertionError(f"{self.name} launched {launches} of our kernels")
        flat = [each.flatten() for each in tensors if each is not None]
        return torch.cat([each[:: len(each) // SAMPLES | 1] for each in flat]).tolist()

    def peak(self) -> int:
        with self.entered():
            return peak_bytes(self.step, self.setting.device)

    def seconds(self) -> float:
        """By the wall clock, so that the host's time counts as it does for a user."""
        with self.entered():
            self.step()  # The card has rested, or run another variant.
            return timing.host_timer(self.step, STEPS_A_ROUND)()


def compile_variant(case: ModelCase, name: str, setting: Setting) -> None:
    try:
        Variant(case, name, setting).results()
    finally:
        tlt.disable()
        torch.compiler.reset()


class Elsewhere:
    """A `Variant` in a process of its own, which starts to compile at once."""

    def __init__(self, case: ModelCase, name: str, setting: Setting) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, case, name, setting))
        self.process.start()
        theirs.close()
        self.connection.send("results")

    def answer(self, method: str | None) -> Any:
        if method:
            self.connection.send(method)
        if isinstance(answer := self.connection.recv(), Exception):
            raise answer
        return answer

    def results(self) -> Any:
        return self.answer(None)

    def peak(self) -> Any:
        return self.answer("peak")

    def seconds(self) -> Any:
        return self.answer("seconds")

    def close(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.join()


def serve(connection: Connection, case: ModelCase, name: str, setting: Setting) -> None:
    try:
        setting.enter()
        variant = Variant(case, name, setting)
        while True:
            connection.send(getattr(variant, connection.recv())())
    except Exception as error:
        connection.send(RuntimeError(f"{name}: {summary_of(error)}"))
        raise


def random_model(architecture: Architecture, attention: str, setting: Setting) -> Any:
    import transformers

    endless = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    configuration = transformers.AutoConfig.for_model(
        architecture.model_type, **architecture.sizes, **endless
    )
    builder = getattr(transformers, f"AutoModelFor{architecture.head}")
    with setting.device:
        return builder.from_config(
            configuration, attn_implementation=attention, dtype=setting.dtype
        )


def random_inputs(case: ModelCase, setting: Setting) -> dict[str, Any]:
    sizes, device = case.architecture.sizes, setting.device
    if case.architecture.head == "ImageClassification":
        pixels = setting.randn(case.batch, 3, sizes["image_size"], sizes["image_size"])
        return {"pixel_values": pixels, "labels": torch.arange(case.batch, device=device) % 2}

    tokens = torch.randint(1, sizes["vocab_size"], (case.batch, case.length), device=device)
    if case.new_tokens:
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs: dict[str, Any] = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    if case.rows == "padded":
        lengths = torch.linspace(case.length // 4, case.length, case.batch, device=device)
        is_used = torch.arange(case.length, device=device) < lengths[:, None]
        inputs |= {"attention_mask": is_used.long(), "labels": tokens.where(is_used, -100)}
    if case.rows == "packed":
        inputs |= packed_row(case.length, device)
    return inputs


def packed_row(length: int, device: torch.device) -> dict[str, Tensor | int]:
    """Six documents, described as by transformers' `DataCollatorWithFlattening`."""
    lengths = [length * share // 24 for share in (1, 5, 2, 3, 4)]
    lengths.append(length - sum(lengths))
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return {
        "position_ids": torch.cat([torch.arange(each, device=device) for each in lengths])[None],
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }
