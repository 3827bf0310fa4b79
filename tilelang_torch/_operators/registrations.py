"""Importing this module completes every operator."""

from . import attention_autograd as attention_autograd
from . import attention_cache as attention_cache
from . import attention_lse as attention_lse
from . import attention_vmap as attention_vmap
from . import flops as flops
from . import gemm_autograd as gemm_autograd
from . import gemm_vmap as gemm_vmap
from . import selective_checkpoints as selective_checkpoints
