"""Quantised keys or values that the caller owns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _native
from ._append import append_kv
from ._arrays import library_of, require
from ._arrays.base import DTYPE, SHAPE
from ._errors import UnsupportedError
from ._options import format_name, whole_number
from ._serving import Blocks

_BLOCK = 32


class QuantizedKv(Blocks):
    """Keys or values as codes, with a bfloat16 scale for each block of 32 elements of a head.

    `attention` and `append_kv` take one wherever they take an array of keys or values. It holds its
    two arrays without copying them, in any strides.

    Args:
        codes: ``[..., codes of a head]``, in the type that the format has.
        scales: ``[..., scales of a head]``.
        format: ``"int8"``, ``"int4"``, ``"int16"``, ``"fp8"`` or ``"fp8-e5m2"``.
        head_dim: The elements of a head, without the zeros that fill up its last block.
    """

    __module__ = "onchip"

    def __init__(self, codes: Any, scales: Any, format: str, head_dim: int) -> None:
        library = library_of("codes", codes)
        require(library, "scales", scales)
        super().__init__(codes, scales, whole_number("head_dim", head_dim, 1))
        self._format, dtype, *counts = _layout(format, self._head_dim)
        self._outer = tuple(library.describe("codes", codes)[SHAPE])[:-1]
        parts = ("codes", codes, dtype), ("scales", scales, "bf16")
        for (name, part, wanted), count in zip(parts, counts, strict=True):
            raw = library.describe(name, part)
            if raw[DTYPE] != wanted:
                raise TypeError(f"{name} is {raw[DTYPE]}, but those of {self._format} are {wanted}")
            if tuple(raw[SHAPE]) != (*self._outer, count):
                raise ValueError(
                    f"{name} has shape {list(raw[SHAPE])}, but {self._format} heads of "
                    f"{self._head_dim} need {[*self._outer, count]}"
                )

    @classmethod
    def zeros(cls, shape: Sequence[int], format: str, *, like: Any) -> QuantizedKv:
        """Makes an empty cache, such as ``[pages, page_size, kv_heads, head_dim]``.

        Its arrays are of the library, and on the device, of the array `like`.
        """
        sizes = [whole_number("each size in shape", size, 0) for size in shape]
        if not sizes:
            raise ValueError("shape is empty; give at least the head size")
        *outer, head_dim = sizes
        _, dtype, codes, scales = _layout(format, head_dim or 1)
        zeros = library_of("like", like).zeros
        parts = zeros(like, (*outer, codes), dtype), zeros(like, (*outer, scales), "bf16")
        return cls(*parts, format, head_dim)

    @classmethod
    def quantize(cls, x: Any, format: str) -> QuantizedKv:
        """Quantises ``[batch, tokens, heads, size]`` or ``[tokens, heads, size]`` where it is."""
        shape = tuple(library_of("x", x).describe("x", x)[SHAPE])
        if len(shape) not in (3, 4):
            raise ValueError(f"x has shape {list(shape)}; give [batch, tokens, heads, head size]")
        if len(shape) == 3:
            return cls.quantize(x[None], format)[0]
        # The kernel stores keys and values together.
        result, unused = (cls.zeros(shape, format, like=x) for _ in range(2))
        append_kv(result, unused, x, x)
        return result

    @property
    def codes(self) -> Any:
        """The array of codes."""
        return self._codes

    @property
    def scales(self) -> Any:
        """The array of scales. In ``"int4"``, an offset follows each."""
        return self._scales

    @property
    def format(self) -> str:
        """The name of the format."""
        return self._format

    @property
    def head_dim(self) -> int:
        """The elements of a head."""
        return self._head_dim

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of what it stands for."""
        return *self._outer, self._head_dim

    def dequantize(self) -> Any:
        """The float32 array that `attention` sees in it. This is for checking, and is not fast."""
        library = library_of("codes", self._codes)
        if library.module is None:
            raise UnsupportedError(f"a {library.name} cannot be dequantised; use NumPy or PyTorch")
        stack, codes, scales = library.module.stack, self._codes, library.to_f32(self._scales)
        count = -(-self._head_dim // _BLOCK)
        blocks = *self._outer, count, _BLOCK
        if self._format == "int4":
            x = library.to_f32(stack([codes & 15, codes >> 4], -1)).reshape(blocks)
            x = x * scales[..., 0::2, None] + scales[..., 1::2, None]
        else:
            x = library.to_f32(codes).reshape(blocks) * scales[..., None]
        if _native.is_rotated(self._format):
            # Sums, not a matrix product, which a GPU may round to TF32.
            for _ in range(_BLOCK.bit_length() - 1):
                low, high = x[..., : _BLOCK // 2], x[..., _BLOCK // 2 :]
                x = stack([low + high, low - high], -1).reshape(blocks)
            x = x * _BLOCK**-0.5
        return x.reshape(*self._outer, count * _BLOCK)[..., : self._head_dim]

    def __getitem__(self, index: Any) -> QuantizedKv:
        """Indexes both arrays, along any axes but the last."""
        return type(self)(self._codes[index], self._scales[index], self._format, self._head_dim)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds only the constructor's arguments, which no release changes.
        return type(self), (self._codes, self._scales, self._format, self._head_dim)

    def __repr__(self) -> str:
        return f"<onchip.QuantizedKv {self._format} {list(self.shape)}>"


def _layout(format: Any, head_dim: int) -> tuple[str, str, int, int]:
    layout = _native.kv_layout(format_name(format), head_dim)
    if not layout[3]:
        raise ValueError(f"{layout[0]} is not quantised; use a plain array of that type")
    return layout
