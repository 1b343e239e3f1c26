"""Exact FlashAttention, fitted to the chip in hand and compiled at run time.

Functions take NumPy arrays, PyTorch tensors or any DLPack array, run where the data is, and return
the same kind of array.
"""

import importlib
from typing import TYPE_CHECKING

from . import _native, kernel_cache, plan
from ._append import append_kv
from ._attention import attention
from ._devices import DeviceInfo, device_options, devices, energy_meter, set_num_threads
from ._errors import UnsupportedError
from ._kernels import last_report, warm
from ._kv_cache import KvCache, KvStep
from ._kv_file import RawKvFile
from ._layers import (
    QuantizedWeights,
    add,
    layer_norm,
    linear,
    matmul,
    mul,
    quantize,
    rms_norm,
    rope,
    rope_in_place,
    silu,
    softmax,
    swiglu,
)
from ._merge import merge
from ._native import EnergyMeter, MemoryPlan, Occupancy, Report, SequenceId
from ._quantized import QuantizedKv
from ._rope import Rope
from ._saved import SavedKv, SaveReport
from ._spilling import SpillingKvCache

__version__: str = _native.VERSION

__all__ = [
    "DeviceInfo",
    "EnergyMeter",
    "KvCache",
    "KvStep",
    "MemoryPlan",
    "Occupancy",
    "QuantizedKv",
    "QuantizedWeights",
    "RawKvFile",
    "Report",
    "Rope",
    "SaveReport",
    "SavedKv",
    "SequenceId",
    "SpillingKvCache",
    "UnsupportedError",
    "add",
    "append_kv",
    "attention",
    "device_options",
    "devices",
    "energy_meter",
    "kernel_cache",
    "last_report",
    "layer_norm",
    "linear",
    "matmul",
    "merge",
    "mul",
    "plan",
    "quantize",
    "rms_norm",
    "rope",
    "rope_in_place",
    "set_num_threads",
    "silu",
    "softmax",
    "swiglu",
    "warm",
]

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import flash_attn as flash_attn
    from . import torch as torch
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        """Imports the modules that need PyTorch when they are first named."""
        if name in ("distributed", "flash_attn", "torch", "transformers"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
