"""The native calls as PyTorch's custom operators, ``torch.ops.onchip``. Importing defines them."""

from .._arrays.torch import HAS_OPERATORS
from .._errors import UnsupportedError

if not HAS_OPERATORS:
    raise UnsupportedError(
        "tracing, torch.func and tensor subclasses need PyTorch 2.4 or later; "
        "upgrade it, or call onchip on plain tensors"
    )

from . import attention, layers, merge, serving

__all__ = ["attention", "layers", "merge", "serving"]
