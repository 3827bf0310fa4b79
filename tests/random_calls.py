"""Random calls of every operator, in random configurations, each held to the accuracy rule.

    python tests/random_calls.py --place gpu --seeds 0:800 --processes 14

A seed draws what selects a kernel: the operator, its options, the dtype, the strides and the
configuration. Its calls then differ in their lengths and data, so they need few compilations.
Inputs and references stay on the CPU, which leaves a shared GPU to the kernels.
"""

import math
import random
import re
import sys
from collections import Counter
from functools import partial
from itertools import accumulate

import torch

import tilelang_torch as tlt
from support.helpers import DTYPES, amid_nan, our_kernels_into_nan
from support.oracle import check_with_gradients, with_gradients
from support.seed_workers import run_command
from tilelang_torch import _compiler
from tilelang_torch._base import ranking
from tilelang_torch._base.references import judge_of
from tilelang_torch._families.attention.cache import flash_attn_with_kvcache
from tilelang_torch._families.attention.operators import (
    flash_attn_backward,
    flash_attn_forward,
    flash_attn_sinks_backward,
    unit_of_maxima,
)
from tilelang_torch._families.gemm.formulas import ACTIVATIONS, plain_fused_gemm
from tilelang_torch._families.gemm.operators import FLOAT8_FORMATS, gemm, scaled_gemm

CALLS = 25  # Of a seed.
MOST_SCORES = 100_000  # Of a call, to keep its references cheap.
MOST_REFUSALS = 6  # After which a seed takes the recommended configurations.
# One rounding decides the error of a shorter row, so the plain formula's may be tiny by luck.
# Such rows get data whose sums do not cancel.
SHORT_ROW = 8

# ---- Layouts: ways to hold the same values in memory, with NaN in any gaps ----


def in_whole_rows(tensor, offset=0):
    return amid_nan(tensor, offset, 16 - tensor.shape[-1] % 16)


ALIGNED_LAYOUTS = {
    "dense": lambda x: x,
    "padded": in_whole_rows,
    "swapped": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
    "transposed": lambda x: in_whole_rows(x.mT).mT,
}
LAYOUTS = ALIGNED_LAYOUTS | {
    "odd rows": lambda x: amid_nan(x, 0, 1 + x.shape[-1] % 2),
    "transposed and offset": lambda x: in_whole_rows(x.mT, 1).mT,
    "every other": lambda x: in_whole_rows(x.new_empty(*x.shape[:-1], 2 * x.shape[-1]))[
        ..., ::2
    ].copy_(x),
    **{f"offset {offset}": partial(in_whole_rows, offset=offset) for offset in (1, 2, 3)},
}


def drawn_layouts(draw, names):
    """Mostly those of the fast paths, which have the most to get wrong."""
    choices = draw.choice([["dense", "padded", "swapped"]] * 3 + [[*ALIGNED_LAYOUTS], [*LAYOUTS]])
    return {name: draw.choice(choices) for name in names}


def copy_on(device, argument):
    """With the same strides, offset and surroundings."""
    if not isinstance(argument, torch.Tensor):
        return argument
    memory = torch.empty(0, dtype=torch.uint8).set_(argument.untyped_storage())
    layout = argument.storage_offset(), argument.shape, argument.stride()
    storage = memory.to(device, copy=True).untyped_storage()
    return torch.empty(0, dtype=argument.dtype, device=device).set_(storage, *layout)


# ---- Configurations ----

TILE_SIZES = [1, 3, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 256]
KNOB_VALUES = {
    "block_m": [*TILE_SIZES, 320, 512],
    "block_n": [*TILE_SIZES, 320, 512],
    "block_k": [*TILE_SIZES, 512, 1024],
    "threads": [32, 64, 96, 128, 192, 256, 384, 512, 640, 1024],
    "splits": [1, 2, 3, 5, 16, 64],
}
MOST_HELD = 256  # A tile's elements in each thread. Far more take a vendor's compiler minutes.
OTHER_VALUES = [*range(9), 16, 32]


def is_accepted(task, configuration):
    try:
        task.check(configuration)
    except RuntimeError:
        return False
    return True


def drawn_configuration(draw, task):
    """One of the tuner's, with some knobs then set to any value that a tuning file accepts."""
    configuration = draw.choice(ranking.candidates(task)).configuration
    count = draw.choice([0, 1, 2, 2, 3, 3, len(configuration)])
    for knob in draw.sample([*configuration], min(count, len(configuration))):
        changed = [configuration | {knob: value} for value in KNOB_VALUES.get(knob, OTHER_VALUES)]
        configuration = draw.choice([each for each in changed if is_accepted(task, each)])
    tile = configuration["block_m"] * configuration["block_n"]
    held = tile // configuration.get("threads", tile)
    return configuration if held <= MOST_HELD else drawn_configuration(draw, task)


def is_refusal(error):
    """Whether it tells the user what to change, as a fault of ours or of a vendor's would not."""
    return not re.search("internal error|could not compile|failed with|out of memory", str(error))


class Runner:
    """Runs one seed's calls in a place, with the same configuration for each of a program's."""

    def __init__(self, place, draw, note):
        self.place, self.draw, self.note = place, draw, note
        self.is_tuned = draw.random() < 0.75
        self.configurations, self.refusals, self.launches = {}, 0, 0

    def check(self, operator, **given):
        """Runs and judges one operator, and returns its results."""
        arguments = [
            given.get(each.name, each.default_value) for each in operator._schema.arguments
        ]
        results = self.run(operator, arguments, operator is not flash_attn_sinks_backward)
        assert all(each.float().isfinite().all() for each in results), "a result is not finite"
        judge_of(operator, arguments, sinks=given.get("sinks"))(results)
        return results

    def run(self, function, arguments, has_knobs=True):
        """What the function writes into its arguments comes back too."""
        copies = [copy_on(self.place.device, argument) for argument in arguments]
        call = partial(function, *copies)
        with (
            self.place.entered(),
            torch.autograd.set_multithreading_enabled(False),  # A trial is for one thread.
        ):
            trial = self.trial_for(call) if has_knobs and self.is_tuned else _compiler.Trial()
            self.note(self.configurations)
            with ranking.trial(trial), our_kernels_into_nan():
                results = call()
        if function is flash_attn_with_kvcache:
            for cache, copy in zip(arguments[1:3], copies[1:3], strict=True):
                cache.copy_(copy)
        self.launches += 1
        return [each.cpu() for each in ([results] if torch.is_tensor(results) else results)]

    def trial_for(self, call):
        task = ranking.task_of(call)
        program = task.fields()["operator"]
        while self.refusals < MOST_REFUSALS:
            if program not in self.configurations:
                self.configurations[program] = drawn_configuration(self.draw, task)
            self.note(self.configurations)
            trial = partial(_compiler.Trial, task, self.configurations[program])
            try:
                with ranking.trial(trial(_compiler.Until.COMPILED)):
                    call()
            except RuntimeError as error:
                if not is_refusal(error):
                    raise
                self.refusals += 1
                del self.configurations[program]
            else:
                return trial()
        self.configurations.clear()
        return _compiler.Trial()


# ---- Attention ----


def drawn_length(draw, most):
    """Often 1, a whole number of tiles, or one beside that."""
    tiles = draw.choice([16, 32, 64, 64, 96, 128, 128]) * draw.randint(1, 3)
    length = draw.choice([1, tiles, tiles, tiles - 1, tiles + 1, *draw.choices(range(1, 301), k=3)])
    length = draw.choice([length] * 5 + [draw.randint(300, 1200)])
    return length if length <= most else draw.randint(1, max(most, 1))


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


class Attention:
    """A dense batch. The other kinds of attention differ in where their sequences lie."""

    def __init__(self, draw):
        self.dtype = draw.choice([*DTYPES, *DTYPES[:2]])
        self.backward = draw.choice([None, None, "atomic", "atomic", "deterministic"])
        sizes = [64, 64, 64, 128, 128, 128, 256, 32, 80, 96, 192, 1, 7, 16, 24, 36, 40, 100, 160]
        self.head_size = draw.choice(sizes + [320, 512] * (not self.backward))
        self.value_size = draw.choice([self.head_size] * 3 + [draw.choice(sizes)])
        self.queries = draw.choice(["one", "few", "many", "many", "many"])
        self.layouts = drawn_layouts(draw, ["q", "k", "v", "grad_out"])
        self.causal, self.lower_right = draw.random() < 0.5, draw.random() < 0.5
        names = "left window", "right window", "softcap", "alibi", "sinks", "dropout", "odd scale"
        chance = draw.choice([0, 0.2, 0.5])
        self.options = [name for name in (*names, "grad_sums") if draw.random() < chance]
        self.sink_dtype = draw.choice(DTYPES)

    def drawn_heads(self, draw):
        kv_heads = draw.choice([1, 1, 2, 3])
        return kv_heads * draw.choice([1, 1, 2, 4] + [8, 17] * (self.queries == "one")), kv_heads

    def drawn_queries(self, draw, most=400):
        if self.queries == "many":
            return max(drawn_length(draw, most), 2)
        return 1 if self.queries == "one" else draw.randint(2, 16)

    def tensors(self, draw, of_queries, of_keys):
        """Scores are sometimes spread out, or keep rising along the keys."""
        q, k = (torch.randn(*sizes, self.head_size) for sizes in (of_queries, of_keys))
        v = torch.randn(*of_keys, self.value_size)
        spread = draw.choice([1, 1, 1, 3, 3 if self.dtype == torch.float32 else 8])
        if draw.random() < 0.2:
            k *= torch.linspace(0.1, spread, k.shape[2])[:, None]
        else:
            q *= spread
        tensors = {"q": q, "k": k, "v": v.abs() if self.value_size < SHORT_ROW else v}
        return {name: tensor.to(self.dtype) for name, tensor in tensors.items()}

    def laid_out(self, tensors):
        return {name: LAYOUTS[self.layouts[name]](tensor) for name, tensor in tensors.items()}

    def drawn_options(self, draw, sequences, heads):
        unit = self.head_size**-0.5
        left = draw.choice([0, 3, 40, 64, 130, 2**40]) if "left window" in self.options else -1
        right = draw.choice([1, 17, 64]) if "right window" in self.options else -1
        scales = [0.0, -unit] if "odd scale" in self.options else [None, unit / 3, 1.5 * unit]
        options = {"window_size": [left, right], "scale": draw.choice(scales), "softcap": 0.0}
        options |= {"alibi_slopes": None, "sinks": None}
        if "softcap" in self.options:
            options["softcap"] = draw.choice([1.5, 30.0])
        if "alibi" in self.options:
            options["alibi_slopes"] = torch.rand(draw.choice([(heads,), (sequences, heads)])) / 8
        if "sinks" in self.options:
            options["sinks"] = (2 * torch.randn(heads)).to(self.sink_dtype)
        return options

    def check_both_ways(self, runner, draw, call):
        call |= {"is_causal": self.causal, "lower_right": self.lower_right, "dropout_p": 0.0}
        if "dropout" in self.options:
            call |= {"dropout_p": draw.choice([0.1, 0.5]), "seed": torch.randint(2**62, ())}
        out, maxima, sums = runner.check(flash_attn_forward, **call)
        if not self.backward:
            return
        grad_out = torch.randn(out.shape).to(self.dtype)
        grad_out = grad_out.abs() if self.value_size < SHORT_ROW else grad_out
        call |= {"out": out, "maxima": maxima, "sums": sums}
        call |= self.laid_out({"grad_out": grad_out})
        if "grad_sums" in self.options:
            call["grad_sums"] = (torch.randn_like(sums) / sums).where(sums != 0, 0)
        call.setdefault("mask_grad", False)
        runner.check(flash_attn_backward, **call, deterministic=self.backward == "deterministic")
        if call["sinks"] is not None:
            unit = unit_of_maxima(call)
            runner.check(flash_attn_sinks_backward, **call, unit=unit)


class Dense(Attention):
    def __init__(self, draw):
        super().__init__(draw)
        self.mask = draw.choice(
            [None, None, None, torch.bool, torch.bool, self.dtype, torch.float32]
        )
        if self.mask:
            self.mask_varies = draw.choice(["everywhere", "everywhere", "by key", "by query"])
            self.layouts["mask"] = draw.choice(["dense", "dense", "transposed", "offset 1"])
            self.mask_grad = self.mask != torch.bool and draw.random() < 0.6

    def check(self, runner, draw):
        heads, kv_heads = self.drawn_heads(draw)
        batch = draw.choice([1, 1, 2, 3])
        if draw.random() < 0.06 and not runner.place.simulated:
            batch = 300 // heads  # More tiles than a GPU has processors.
        queries = self.drawn_queries(draw, min(400, 3000 // (batch * heads)))
        most_keys = min(MOST_SCORES // (batch * heads * queries), 3000 // (batch * heads) + 40)
        keys = drawn_length(draw, most_keys)
        call = self.laid_out(self.tensors(draw, (batch, heads, queries), (batch, kv_heads, keys)))
        if self.mask:
            call["attn_mask"] = self.drawn_mask(draw, batch, heads, queries, keys)
            call["mask_grad"] = self.mask_grad
        self.check_both_ways(runner, draw, call | self.drawn_options(draw, batch, heads))

    def drawn_mask(self, draw, batch, heads, queries, keys):
        """It hides single scores, whole tiles and whole rows."""
        leading = draw.choice([(), (heads,), (batch, 1), (batch, heads)])
        rows = 1 if self.mask_varies == "by key" else queries
        columns = 1 if self.mask_varies == "by query" else keys
        seen = torch.rand(*leading, rows, columns) < draw.choice([0.1, 0.75, 1, 1])
        for _ in range(draw.randint(0, 2)):
            corner = (slice(*sorted(draw.choices(range(n + 1), k=2))) for n in (rows, columns))
            seen[(..., *corner)] = False
        if rows > 1 and draw.random() < 0.3:
            seen[..., draw.randrange(rows), :] = False
        if self.mask == torch.bool:
            return LAYOUTS[self.layouts["mask"]](seen.float()).bool()
        biases = torch.randn(seen.shape) * draw.choice([0, 1, 3])
        return LAYOUTS[self.layouts["mask"]](biases.where(seen, -math.inf).to(self.mask))


def in_pages(draw, sequences, page_size):
    """A pool of (pages, heads, page size, columns) for each of k and v, and their table.

    `sequences` holds each one's k and v, as (heads, length, columns). Unused slots are NaN.
    """
    width = max(1, *(math.ceil(k.shape[1] / page_size) for k, _ in sequences))
    count = len(sequences) * width + 1
    table = integers(draw.sample(range(count), count - 1)).view(-1, width)
    pools = [x.new_full((count, len(x), page_size, x.shape[2]), math.nan) for x in sequences[0]]
    for pages, sequence in zip(table, sequences, strict=True):
        slots = torch.arange(sequence[0].shape[1])
        for pool, tensor in zip(pools, sequence, strict=True):
            pool[pages[slots // page_size], :, slots % page_size] = tensor.transpose(0, 1)
    return pools, table


class Packed(Attention):
    def __init__(self, draw):
        super().__init__(draw)
        self.page_size = 0 if self.backward else draw.choice([0, 16, 48, 64, 256])
        self.lower_right |= self.page_size > 0

    def check(self, runner, draw):
        (heads, kv_heads), count = self.drawn_heads(draw), draw.choice([1, 2, 3, 5])
        queries = [self.drawn_queries(draw, 3000 // (count * heads)) for _ in range(count)]
        keys = [
            drawn_length(draw, min(MOST_SCORES // each, 3000) // (count * heads) + 40)
            for each in queries
        ]
        for lengths in (queries, keys):
            if count > 1 and draw.random() < 0.3:
                lengths[draw.randrange(count)] = 0
        call = self.tensors(draw, (1, heads, sum(queries)), (1, kv_heads, sum(keys)))
        layout = {"cu_seqlens_q": integers([0, *accumulate(queries)]), "max_seqlen_q": max(queries)}
        layout["cu_seqlens_k"] = integers([0, *accumulate(keys)])
        if self.page_size:
            sequences = list(zip(*(call[name][0].split(keys, 1) for name in "kv"), strict=True))
            (call["k"], call["v"]), layout["block_table"] = in_pages(
                draw, sequences, self.page_size
            )
        options = self.drawn_options(draw, count, heads)
        self.check_both_ways(runner, draw, self.laid_out(call) | layout | options)


class Decoding(Attention):
    def __init__(self, draw):
        super().__init__(draw)
        self.backward, self.lower_right = None, True
        self.queries = draw.choice(["one", "one", "few", "many"])
        self.page_size = draw.choice([0, 0, 0, 16, 48, 64, 256])
        self.appends = draw.random() < 0.7
        self.pairs = draw.choice([0, self.head_size // 2, self.head_size // 5]) * self.appends
        self.interleaved = draw.random() < 0.5
        self.angle_dtype = draw.choice([self.dtype, torch.float32])
        self.extras = [each for each in ("items", "pads") if draw.random() < 0.4]

    def check(self, runner, draw):
        (heads, kv_heads), batch = self.drawn_heads(draw), draw.choice([1, 2, 3])
        queries = self.drawn_queries(draw, 1000 // (batch * heads))
        most = min(MOST_SCORES // queries, 6000) // (batch * heads)
        before = [drawn_length(draw, most) - self.appends for _ in range(batch)]
        new = queries * self.appends
        capacity = max(before) + new + draw.choice([0, 0, 5, 200])
        q, k, v = self.tensors(draw, (batch, heads, queries), (batch, kv_heads, capacity)).values()
        call = {"cache_seqlens": integers(before), "causal": self.causal}
        call |= {"rotary_interleaved": self.interleaved, "num_splits": draw.choice([0, 0, 2, 7])}
        if self.appends:
            tokens = self.tensors(draw, (0,), (batch, kv_heads, new))
            call |= {
                name: LAYOUTS[self.layouts["q"]](tokens[name]).transpose(1, 2) for name in "kv"
            }
        if self.pairs:
            angles = 7 * torch.rand(capacity, self.pairs)
            call["rotary_cos"] = angles.cos().to(self.angle_dtype)
            call["rotary_sin"] = angles.sin().to(self.angle_dtype)

        has_pads = "pads" in self.extras and not self.page_size
        pads = [draw.randint(0, length) // 2 * has_pads for length in before]
        for item, (pad, length) in enumerate(zip(pads, before, strict=True)):
            for cache in (k, v):
                cache[item, :, :pad] = cache[item, :, length:] = math.nan
        if self.page_size:
            (k, v), call["block_table"] = in_pages(draw, [*zip(k, v, strict=True)], self.page_size)
        elif "items" in self.extras:
            k, v, call["cache_batch_idx"] = k.flip(0), v.flip(0), integers(range(batch)).flip(0)
        if has_pads:
            call["cache_leftpad"] = integers(pads)

        q, k, v = (x.transpose(1, 2) for x in self.laid_out({"q": q, "k": k, "v": v}).values())
        earlier, options = (k.clone(), v.clone()), self.drawn_options(draw, batch, heads)
        runner.check(flash_attn_with_kvcache, q=q, k_cache=k, v_cache=v, **call, **options)
        for old, cache in zip(earlier, (k, v), strict=True):
            changed = (old != cache) & ~(old.isnan() & cache.isnan())
            assert changed.sum() == batch * new * cache[0, 0].numel(), "other slots were written"


# ---- Products ----

SIZES = {
    "one": [1],
    "few": [16, 32],
    "few and ragged": [2, 3, 7, 15, 17, 31],
    "whole": [48, 64, 80, 96, 128, 192, 208, 256, 272, 384, 512],
    "ragged": [size for size in range(33, 400) if size % 4],
}
LONG_SUMS = {"whole": [1024, 1104, 2048], "ragged": [1001, 1537, 2222]}


class Product:
    def __init__(self, draw):
        styles = [*SIZES, *["whole"] * 4, "ragged"]
        self.styles = [draw.choice(styles) for _ in "mnk"]
        self.layouts = drawn_layouts(draw, "ab")
        self.transposed = draw.choice(["", "b", "b", "a", "ab"])
        self.batched = draw.choice(["", "", "", "a", "b", "ab"])

    def drawn_shapes(self, draw):
        """Those of a, of b and of the result."""
        m, n, k = (draw.choice(SIZES[style]) for style in self.styles)
        batch = draw.choice([(2,), (3,), (2, 2)] if m * n < 50_000 else [(2,)]) * bool(self.batched)
        if self.styles[2] in LONG_SUMS and m * n < 50_000 and draw.random() < 0.2:
            k = draw.choice(LONG_SUMS[self.styles[2]])
        a_batch, b_batch = (batch * (name in self.batched) for name in "ab")
        return (*a_batch, m, k), (*b_batch, k, n), (*batch, m, n)

    def laid_out(self, name, tensor):
        layout = LAYOUTS[self.layouts[name]]
        return layout(tensor.mT.contiguous()).mT if name in self.transposed else layout(tensor)


FORMS = {
    "constant": lambda shape: (),
    "by column": lambda shape: shape[-1:],
    "by row": lambda shape: (*shape[:-1], 1),
    "by element": lambda shape: shape,
}


class Gemm(Product):
    def __init__(self, draw):
        super().__init__(draw)
        self.dtype = draw.choice([*DTYPES, *DTYPES[:2]])
        self.activation = draw.choice([None, None, *ACTIVATIONS])
        self.is_gated, self.trains = draw.random() < 0.25, draw.random() < 0.25
        names = ["bias", "residual", *["up_bias"] * self.is_gated]
        forms = [*FORMS, "by column", "by element"]
        self.forms = {name: draw.choice(forms) for name in names if draw.random() < 0.4}

    def check(self, runner, draw):
        of_a, of_b, of_out = self.drawn_shapes(draw)
        shapes = {"a": of_a, "b": of_b} | ({"up": of_b} if self.is_gated else {})
        shapes |= {name: FORMS[form](of_out) for name, form in self.forms.items()}
        results = [of_out, *(shapes.values() if self.trains else [])]
        is_short = any(math.prod(shape[-1:]) < SHORT_ROW for shape in results)

        def random_tensor(shape, gain=1):
            values = torch.randn(shape) * gain
            return (values.abs() if is_short else values).to(self.dtype)

        gain = 2 / of_a[-1] ** (1 if is_short else 0.5)  # To where the activations bend.
        call = {name: random_tensor(shapes[name]) for name in self.forms}
        call["a"] = self.laid_out("a", random_tensor(of_a))
        for name in ("b", "up")[: 1 + self.is_gated]:
            call[name] = self.laid_out("b", random_tensor(of_b, gain))
        if self.trains:
            self.check_training(runner, call, random_tensor(of_out))
        else:
            runner.check(gemm, **call, activation=self.activation)

    def check_training(self, runner, call, grad_out):
        def ours(a, b, bias, *others):
            return gemm(a, b, bias, self.activation, *others)

        def train(grad_out, *inputs):
            return with_gradients(ours, inputs, grad_out)

        inputs = [call.get(name) for name in ("a", "b", "bias", "residual", "up", "up_bias")]
        if self.activation == "relu":  # At its corner, rounding picks either slope.
            product = plain_fused_gemm(*(None if x is None else x.float() for x in inputs[:3]))
            grad_out = grad_out.where(product.abs() > 1e-3, 0)
        formula = partial(plain_fused_gemm, activation=self.activation)
        results = runner.run(train, [grad_out, *inputs])
        check_with_gradients(results, formula, formula, inputs, grad_out)


class ScaledGemm(Product):
    def __init__(self, draw):
        super().__init__(draw)
        self.out_dtype = draw.choice([None, torch.bfloat16, *DTYPES])
        self.bias_dtype = draw.choice([None, None, *DTYPES])
        self.by_row, self.is_fast = draw.random() < 0.5, draw.random() < 0.3
        self.cpu_format = draw.choice([torch.float8_e4m3fn, torch.float8_e4m3fnuz])

    def check(self, runner, draw):
        of_a, of_b, (*_, m, n) = self.drawn_shapes(draw)
        target = runner.place.name
        if target == "gpu":
            one = torch.ones(1, 1, device="cuda")
            target = ranking.task_of(partial(gemm, one, one)).fields()["target"]
        call = {"out_dtype": self.out_dtype, "use_fast_accum": self.is_fast}
        for name, shape in (("a", of_a), ("b", of_b)):
            values = torch.randn(shape)
            # Hopper sums in about 14 bits, which hold small integers exactly.
            if self.is_fast or self.out_dtype in (torch.float16, torch.float32) or n < SHORT_ROW:
                values = values.round().abs() if n < SHORT_ROW else values.round()
            call[name] = self.laid_out(name, values.to(FLOAT8_FORMATS.get(target, self.cpu_format)))
        for name, shape in (("scale_a", (m, 1)), ("scale_b", (1, n))):
            call[name] = (0.5 + torch.rand(shape if self.by_row else ())) / 4
        if self.bias_dtype:
            call["bias"] = torch.rand(n).to(self.bias_dtype)
        runner.check(scaled_gemm, **call)


# ---- Seeds ----

KINDS = [Dense, Gemm, Packed, Dense, Decoding, Gemm, Dense, ScaledGemm]


def check_seed(place, seed, note=print, calls=CALLS):
    """Raises at the first wrong result. Gives counts of what it did."""
    draw = random.Random(seed)
    kind = KINDS[seed % len(KINDS)](draw)
    description = f"{type(kind).__name__} {vars(kind)}".replace("torch.", "")

    def note_call(configurations):
        note(f"call {number} of {description}, in {configurations or 'the recommendation'}")

    runner, before, number = Runner(place, draw, note_call), tlt.stats(), 0
    while runner.launches < calls and number < calls:
        torch.manual_seed(seed * 1000 + number)
        kind.check(runner, random.Random(f"{seed} {number}"))
        number += 1
    compiles = tlt.stats().compiles - before.compiles
    return Counter(calls=runner.launches, compilations=compiles, refusals=runner.refusals)


if __name__ == "__main__":
    sys.exit(run_command(check_seed, __doc__, calls=CALLS))
