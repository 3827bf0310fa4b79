"""Importing this module completes every operator."""

from .._base.references import REFERENCES
from . import flops  # noqa: F401
from .attention import autograd, cache, lse, references, selective_checkpoints, vmap  # noqa: F401
from .gemm import autograd as gemm_autograd  # noqa: F401
from .gemm import references as gemm_references
from .gemm import vmap as gemm_vmap  # noqa: F401

REFERENCES.update(references.REFERENCES | gemm_references.REFERENCES)
