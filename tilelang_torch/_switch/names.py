"""What each of TileLang's modules holds here."""

import logging
import os
from types import ModuleType
from typing import Any

import torch

from .. import _compiler, autotuner, language, layout, math, profiler, testing, transform
from .._jit.function import compile, jit
from .._jit.kernel import JITKernel
from .._jit.profiler import get_tensor_supply
from .._jit.targets import default_device
from ..carver.arch import driver
from ..language import sparse
from ..language.expressions import Expr
from . import devices, dialect, emitter, marks

_VERSION = "0.1.13"
"""The release of TileLang whose language this follows."""


def _public(*modules: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def _set_log_level(level: int | str) -> None:
    logging.getLogger("tilelang_torch").setLevel(level.upper() if isinstance(level, str) else level)


def _keep_cache() -> None:
    """An entry's key has all that its kernel depends on, so the cache cannot change a result."""


def _unchanged(program: object) -> object:
    return program


def _const(value: Any, dtype: object = None) -> Any:
    return value if dtype is None else language.cast(value, dtype)


def modules() -> dict[str, dict[str, Any]]:
    cache = dict.fromkeys(("disable_cache", "enable_cache", "clear_cache"), _keep_cache)
    compiling = {"jit": jit, "compile": compile, "JITKernel": JITKernel}
    swizzles = dict.fromkeys(
        (
            f"make_{kind}_swizzled_layout"
            for kind in ("full_bank", "half_bank", "quarter_bank", "wgmma", "volta")
        ),
        layout.make_swizzled_layout,
    )
    swizzles["make_linear_layout"] = layout.make_swizzled_layout  # None can change a result.
    intrinsics = {
        "TensorCoreIntrinEmitter": emitter.TensorCoreIntrinEmitter,
        "get_swizzle_layout": emitter.get_swizzle_layout,
        "make_mma_swizzle_layout": layout.make_swizzled_layout,
    }
    tensors = {
        "TensorSupplyType": profiler.TensorSupplyType,
        "torch_assert_close": testing.torch_assert_close,
        "get_tensor_supply": get_tensor_supply,
        "map_torch_type": lambda dtype: language.dtype(dtype).as_torch(),
    }
    dtypes = {name: x for name, x in _public(language).items() if isinstance(x, language.dtype)}
    torch_dtypes = {
        x.as_torch(): str(x) for x in dtypes.values() if hasattr(torch, x) and x.bits >= 8
    }
    sparse_layout = {
        "GROUP_CONFIG": {each: sparse.group_of(each) for each in dtypes.values()},
        "get_e_factor": sparse.get_e_factor,
    }
    scalars = _public(language) | {"const": _const, "PrimExpr": Expr}
    return {
        "tilelang": {
            **compiling,
            **cache,
            **_public(math),
            "__version__": _VERSION,
            "DataType": language.dtype,
            "Fragment": layout.Fragment,
            "Layout": layout.Layout,
            "PassConfigKey": transform.PassConfigKey,
            "Profiler": profiler.Profiler,
            "TensorSupplyType": profiler.TensorSupplyType,
            "autotune": autotuner.autotune,
            "set_log_level": _set_log_level,
        },
        "tilelang.autotuner": _public(autotuner),
        "tilelang.cache": cache,
        "tilelang.carver": {},
        "tilelang.carver.arch": {},
        "tilelang.carver.arch.driver": _public(driver),
        "tilelang.contrib": {},
        "tilelang.contrib.nvcc": _public(devices),
        "tilelang.cuda": {},
        "tilelang.cuda.intrinsics": intrinsics,
        "tilelang.cuda.intrinsics.layout": {},
        "tilelang.cuda.intrinsics.layout.mma_layout": intrinsics,
        "tilelang.cuda.intrinsics.macro": {},
        "tilelang.cuda.intrinsics.macro.mma_macro_generator": intrinsics,
        "tilelang.cuda.intrinsics.sparse_layout": sparse_layout,
        "tilelang.env": {"TILELANG_CACHE_DIR": os.fsdecode(_compiler.cache_folder())},
        "tilelang.intrinsics": intrinsics,
        "tilelang.intrinsics.mma_macro_generator": intrinsics,
        "tilelang.jit": compiling,
        "tilelang.language": dialect.members(),
        "tilelang.language.dtypes": dtypes
        | {"dtype": language.dtype, "_TORCH_DTYPE_TO_STR": torch_dtypes},
        "tilelang.language.fp8": _public(devices),
        "tilelang.layout": _public(layout) | swizzles,
        "tilelang.math": _public(math),
        "tilelang.profiler": _public(profiler),
        "tilelang.profiler.bench": _public(profiler),
        "tilelang.testing": _public(testing, marks),
        "tilelang.tileop": {},
        "tilelang.tileop.base": {"GemmWarpPolicy": language.GemmWarpPolicy},
        "tilelang.transform": _public(transform) | {"simplify_prim_func": _unchanged},
        "tilelang.utils": tensors | _public(devices),
        "tilelang.utils.device": {"get_current_device": default_device},
        "tilelang.utils.target": _public(devices),
        "tilelang.utils.tensor": tensors,
        "tvm": {"DataType": language.dtype},
        "tvm.ir": {"PrimExpr": Expr},
        "tvm.testing": _public(marks),
        "tvm.tir": scalars,
        "tvm.tirx": scalars,
    }
