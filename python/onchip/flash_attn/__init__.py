"""The seven functions of flash-attn 2.8, with its names, argument order and meaning.

They take PyTorch's tensors on the CPU or on CUDA, in float32 as well as the 16-bit types.
"""

from . import bert_padding as bert_padding
from . import flash_attn_interface as flash_attn_interface
from ._cached import flash_attn_with_kvcache
from ._training import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__version__ = "2.8.0"
"""The release of flash-attn that this stands in for, which programs test for its features."""

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
