"""Calls of the operators on meta tensors, for the tools that look at many kernels.

The last three functions give each call's name, with a function that finds its programs.
"""

import itertools
from functools import partial

import torch

from support.programs import attention_programs, meta, operators, programs_for
from tilelang_torch._families.gemm.operators import FLOAT8_FORMATS

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
PASSES = {"forward": False, "backward": True}


def attention_calls():
    for size, causal, backward in itertools.product((64, 128), (False, True), (False, True)):
        q = meta(4, 16, 4096, size)
        yield f"flagship {size} {causal} {backward}", (q, q, q, causal), {"backward": backward}
    q = meta(1, 16, 4096, 128)
    options = {name: {name: True} for name in ("window", "softcap", "alibi", "sinks", "packed")}
    options["everything"] = dict.fromkeys(options, True) | {"dropout": 0.1}
    options["bool mask"] = {"mask": meta(4096, 4096, dtype=torch.bool)}
    options["float mask"] = {"mask": meta(16, 4096, 4096).requires_grad_(), "dropout": 0.1}
    options["deterministic"] = {"deterministic": True}
    for (name, each), backward in itertools.product(options.items(), (False, True)):
        yield f"{name} {backward}", (q, q, q, True), each | {"backward": backward}
    odd = {
        "float32": meta(2, 4, 500, 64, dtype=torch.float32),
        "misaligned": meta(2, 4, 500, 36, dtype=torch.float16, offset=1),
        "wide": meta(2, 4, 500, 256),
    }
    for (name, q), backward in itertools.product(odd.items(), (False, True)):
        yield f"{name} {backward}", (q, q, q), {"backward": backward}
    q, cache, pages = meta(8, 32, 1, 128), meta(8, 8, 32768, 128), meta(99, 8, 16, 128)
    yield "decoding", (q, cache, cache), {}
    for flags in ("", "appends rotary", "window softcap alibi sinks", "paged", "paged window"):
        k = pages if "paged" in flags else cache
        yield f"cached {flags}", (q, k, k, True), dict.fromkeys(["cached", *flags.split()], True)


def gemm_calls(target):
    for m, n, k in [(4096, 4096, 4096), (16, 4096, 14336), (128, 1024, 4096), (100, 50257, 770)]:
        yield f"flagship {m} {n}", operators.gemm, (meta(m, k), meta(n, k).T)
    a, b = meta(2048, 1024), meta(1024, 2048)
    yield "float32", operators.gemm, (a.float(), b.float())
    for activation in ("relu", "gelu", "gelu_tanh", "silu"):
        yield activation, operators.gemm, (a, b, meta(2048), activation)
    gated = a, b, meta(2048), "silu", meta(2048, 2048), b, meta(2048)
    yield "gated", operators.gemm_forward, gated
    b = meta(8192, 512)
    yield "gated and split", operators.gemm, (meta(16, 8192), b, None, None, None, b)
    yield from grouped_calls(8, 16384, 2048, 1024)
    if target in FLOAT8_FORMATS:
        scale = meta(2048, 1, dtype=torch.float32)
        a = a.to(FLOAT8_FORMATS[target])
        yield "float8", operators.scaled_gemm, (a, a.T, scale, scale.T, None, torch.bfloat16)
        blocks = meta(a.shape[1] // 128, 2048, dtype=torch.float32).T
        of_b = meta(16, a.shape[1] // 128, dtype=torch.float32).T
        yield "block scales", operators.scaled_gemm, (a, a.T, blocks, of_b, None, torch.bfloat16)
    for rows, scales in [(16, meta(16, 2048)), (2048, meta(64, 2048, dtype=torch.uint8))]:
        call = meta(rows, 2048), meta(2048, 256, dtype=torch.int32), scales
        yield f"{rows} rows of 4 bits", operators.gemm_4bit, call


def grouped_calls(groups, rows, n, k):
    """An expert's product, and its two gradients."""
    x, w, y = meta(rows, k), meta(groups, n, k), meta(rows, n)
    for name, operands in {"": (x, w.mT), " of x": (y, w), " of w": (y.T, x)}.items():
        call = *operands, meta(groups, dtype=torch.int32)
        yield f"{rows} in {groups} groups{name}", operators.grouped_gemm, call


def more_attention_calls():
    """Each choice of tiles meets the options that cost the most registers."""
    oddities = {
        "plain": {},
        "bool mask": {"mask": meta(4096, 4096, dtype=torch.bool)},
        "dropout": {"dropout": 0.1},
        "packed": {"packed": True},
    }
    for way, backward in PASSES.items():
        for size in (32, 64, 80, 96, 128, 160, 192, 256, *([] if backward else [384, 512])):
            for name, dtype in DTYPES.items():
                q = meta(4, 16, 4096, size, dtype=dtype)
                yield f"{way} {size} {name} causal", (q, q, q, True), {"backward": backward}
        for size, (name, options) in itertools.product((64, 128, 256), oddities.items()):
            q = meta(1, 32, 4096, size)
            yield f"{way} {size} {name}", (q, q, q), options | {"backward": backward}
        q, mask = meta(4, 16, 4096, 128), meta(1, 1, 4096, 4096)
        layouts = {
            "short": [meta(2, 4, 100, 128)] * 3,
            "grouped heads": [q, *[meta(4, 2, 4096, 128)] * 2],
            "transposed keys": [q, *[meta(4, 16, 128, 4096).mT] * 2],
            "misaligned": [meta(4, 16, 4096, 128, offset=1)] * 3,
            "narrower values": [*[meta(4, 16, 4096, 192)] * 2, q],
        }
        for name, tensors in layouts.items():
            yield f"{way} {name}", tensors, {"backward": backward}
            options = {"mask": mask, "dropout": 0.1, "backward": backward}
            if name != "short":
                yield f"{way} {name} with mask and dropout", tensors, options
    for size in (64, 128, 256):
        q = meta(4, 16, 4096, size)
        yield f"backward {size} deterministic", (q, q, q), {"backward": True, "deterministic": True}
    for size, queries in itertools.product((64, 128, 256), (1, 8)):
        q, pages = meta(8, 32, queries, size, dtype=torch.float16), meta(99, 8, 16, size).half()
        yield f"paged {size} by {queries}", (q, pages, pages, True), {"cached": True, "paged": True}
    q, pages = meta(1, 32, 4096, 128), meta(99, 8, 256, 128)
    yield "paged prefill", (q, pages, pages, True), {"packed": True, "paged": True}


def more_gemm_calls(target):
    """The shapes get different tiles."""
    shapes = [(8192, 8192, 1024), (4864, 3584, 4096), (4864, 3072, 4096), (4864, 2048, 4096)]
    shapes += [(2048, 2048, 2048), (1024, 2048, 512), (512, 512, 8192), (1, 8192, 8192)]
    for m, n, k in shapes:
        a, b, shape = meta(m, k), meta(n, k).T, f"{m}x{n}x{k}"
        yield shape, operators.gemm, (a, b)
        yield f"{shape} float16 row-major", operators.gemm, (a.half(), meta(k, n).half())
        yield f"{shape} transposed a", operators.gemm, (meta(k, m).T, meta(k, n))
        yield f"{shape} epilogue", operators.gemm_forward, (a, b, meta(n), "gelu", meta(m, n))
        yield f"{shape} gated", operators.gemm, (a, b, None, "silu", None, b)
        if float8 := FLOAT8_FORMATS.get(target):
            scales = meta(m, 1, dtype=torch.float32), meta(1, n, dtype=torch.float32)
            call = a.to(float8), b.to(float8), *scales, meta(n), torch.bfloat16
            yield f"{shape} float8", operators.scaled_gemm, call
    for shape in [(32, 32768, 5760, 2880), (128, 2048, 1536, 2048), (128, 8, 1536, 2048)]:
        yield from grouped_calls(*shape)
    x, w, offs = meta(4096, 1024), meta(8, 2048, 1024), meta(8, dtype=torch.int32)
    yield "groups of columns", operators.grouped_gemm, (w, x.T, offs)
    yield "groups in float32", operators.grouped_gemm, (x.float(), w.float().mT, offs)
    yield "batched", operators.gemm, (meta(64, 512, 128), meta(64, 128, 512))
    yield "misaligned", operators.gemm, (meta(4096, 4096, offset=1), meta(4096, 4096))
    yield "odd sizes", operators.gemm, (meta(4097, 1001), meta(1001, 4099))


def _found(target, attention, gemms):
    for name, arguments, options in attention:
        yield f"attention {name}", partial(attention_programs, target, *arguments, **options)
    for name, operator, arguments in gemms:
        yield f"gemm {name}", partial(programs_for, target, operator.default, *arguments)


def main_calls(target):
    """Those whose speed matters most."""
    q, narrow, cache = meta(4, 32, 4096, 128), meta(4, 32, 4096, 64), meta(8, 8, 8192, 128)
    mask = meta(4096, 4096, dtype=torch.bool)
    attention = [
        (f"{way}{name}", arguments, options | {"backward": backward})
        for way, backward in PASSES.items()
        for name, arguments, options in [
            ("", (q, q, q), {}),
            (" causal", (q, q, q, True), {}),
            (" dense mask", (q, q, q), {"mask": mask}),
            (" head size 64", (narrow, narrow, narrow), {}),
        ]
    ]
    attention.append(("one query", (meta(8, 32, 1, 128), cache, cache), {}))
    square = meta(8192, 8192)
    return _found(target, attention, [("8192 cubed", operators.gemm, (square, square.T))])


def latent_calls(target):
    integers, cache = partial(meta, dtype=torch.int32), meta(1024, 64, 1, 576)
    for heads in (16, 128):
        call = meta(8, 1, heads, 576), cache, integers(8, 128), integers(8), 512
        yield f"latent {heads}", partial(programs_for, target, operators.mla_decode.default, *call)
    call = meta(512, 128, 576), meta(8192, 1, 576), integers(512, 1, 2048), 0.1, 512
    yield (
        "latent sparse",
        partial(programs_for, target, operators.mla_sparse_prefill.default, *call),
    )


def usual_calls(target):
    """Every option of the operators, once."""
    found = _found(target, attention_calls(), gemm_calls(target))
    return itertools.chain(found, latent_calls(target))


def wide_calls(target):
    """All of the above."""
    more = _found(target, more_attention_calls(), more_gemm_calls(target))
    return itertools.chain(main_calls(target), usual_calls(target), more)
