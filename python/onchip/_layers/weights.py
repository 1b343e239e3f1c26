"""Weights in 8 or 4 bits."""

from __future__ import annotations

import secrets
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from .. import _native, _streams
from .._arrays import find_library, library_of
from .._arrays.base import HOST, LOCATION, Library, place
from .._calls import find_queue
from .._devices import current_limits, open_device
from .._options import flag, type_name, whole_number

_PICKLE_VERSION = 1
_GGML_BITS = {"q8_0": 8, "q4_0": 4}
_GGML_BLOCK = 32

# An operator of PyTorch's takes no objects, so calls name their weights by a key.
_BY_KEY: weakref.WeakValueDictionary[str, QuantizedWeights] = weakref.WeakValueDictionary()


def quantize(
    w: Any, format: str, group: int = 32, *, zero_point: bool = False, device: Any = None
) -> QuantizedWeights:
    """Quantises weights for `linear`. Each group gets the scale, of several, with the least error.

    The work is done on the CPU's cores, and gives the same codes on every machine.

    Args:
        w: ``[outputs, inputs]`` of finite float32, float16 or bfloat16.
        format: ``"int8"`` or ``"int4"``.
        group: How many weights along a row share a scale: 32, 64 or 128.
        zero_point: Gives each group the code that stands for 0, for weights that lean to one side.
        device: Where the result is kept. The default is where `w` is.
    """
    if type_name(format) not in ("int8", "int4"):
        raise ValueError(f"format is {format!r}; give 'int8' or 'int4'")
    name = _format_name(
        type_name(format), whole_number("group", group, 1), flag("zero_point", zero_point)
    )
    library, limits = library_of("w", w), current_limits()
    raw = library.describe("w", w)
    if library.differentiable and w.requires_grad and library.module.is_grad_enabled():
        message = "w requires a gradient, which quantised weights never give it; pass w.detach()"
        warnings.warn(message, stacklevel=2)
    home = _open(raw[LOCATION] if device is None else str(device))
    threads = open_device(HOST, limits).info()["units"]
    queue = find_queue(library, raw, (None, limits))
    packed = _native.PackedWeights.quantize(queue, raw, name, threads, home)
    like = library.deliver(library.empty(raw, (1,), "f32"))
    return QuantizedWeights._new(packed, home.location, like)


class QuantizedWeights:
    """A matrix ``[outputs, inputs]`` of 8-bit or 4-bit codes, laid out for one device's kernels.

    `quantize` and `from_ggml` make one, and `linear` takes it. It is immutable, and pickles.
    """

    __module__ = "onchip"

    _packed: _native.PackedWeights
    _location: int
    _shape: tuple[int, int]
    _like: Any
    """A tiny array of the kind that `dequantize` returns, or None for NumPy's."""
    _key: str
    _copies: dict[_native.Device, _native.PackedWeights]

    def __init__(self) -> None:
        raise TypeError("make QuantizedWeights with onchip.quantize or QuantizedWeights.from_ggml")

    @classmethod
    def from_ggml(
        cls, blocks: Any, kind: Any, shape: Sequence[int] | None = None, *, device: Any = "cpu"
    ) -> QuantizedWeights:
        """Imports ggml's blocks exactly.

        Args:
            blocks: Bytes, or a host array of them, such as the ``data`` of a tensor of ``gguf``.
            kind: ``"Q8_0"`` or ``"Q4_0"``, or that member of ``gguf.GGMLQuantizationType``.
            shape: ``(outputs, inputs)``. Leave it out if `blocks` has a row for each output.
            device: Where the result is kept.
        """
        name = str(getattr(kind, "name", kind))
        if (bits := _GGML_BITS.get(name.lower())) is None:
            raise ValueError(f"kind is {name}; give 'Q8_0' or 'Q4_0', or dequantise it first")
        library = find_library(blocks)
        like = blocks.new_empty(1) if library and library.differentiable else None
        data = _as_bytes(blocks if like is None else blocks.detach().cpu().numpy())
        if shape is None:
            block_bytes, sizes = 2 + _GGML_BLOCK * bits // 8, data.shape or ()
            if len(sizes) != 2 or sizes[1] % block_bytes:
                raise ValueError(
                    f"blocks has shape {list(sizes)}, not rows of {name} blocks of {block_bytes} "
                    "bytes; check kind, or give shape=(outputs, inputs)"
                )
            shape = sizes[0], sizes[1] // block_bytes * _GGML_BLOCK
        if not hasattr(shape, "__len__") or len(shape) != 2:
            raise ValueError(f"shape is {shape!r}; give (outputs, inputs)")
        sides = [whole_number("each size in shape", size, 0) for size in shape]
        home = _open(str(device))
        packed = _native.PackedWeights.from_ggml(data.tobytes(), bits, sides, home)
        return cls._new(packed, home.location, like)

    @property
    def shape(self) -> tuple[int, int]:
        """``(outputs, inputs)``."""
        return self._shape

    @property
    def format(self) -> str:
        """``"int8"`` or ``"int4"``."""
        return f"int{self._packed.format[0]}"

    @property
    def group(self) -> int:
        """How many weights along a row share a scale."""
        return self._packed.format[1]

    @property
    def zero_point(self) -> bool:
        """Whether each group has a zero point."""
        return self._packed.format[2]

    @property
    def device(self) -> str:
        """Where it is kept: ``cpu``, ``cuda:N`` or ``wgpu:N``."""
        return place(self._location)

    @property
    def nbytes(self) -> int:
        """The memory that it takes there."""
        return self._packed.nbytes

    def to(self, device: Any) -> QuantizedWeights:
        """The same weights on a device. They are copied unless they are there already."""
        home = _open(str(device))
        if home.location == self._location:
            return self
        return self._new(self._packed.copy_to(home), home.location, self._like)

    def dequantize(self) -> Any:
        """The float32 array that `linear` multiplies by, of the kind that was quantised.

        This is for checking, and goes through the host.
        """
        like = self._like
        if like is None:
            import numpy

            like = numpy.empty(1, numpy.float32)
        library = library_of("like", like)
        return self._dequantize(library, like.to(self.device) if library.differentiable else like)

    def __reduce__(self) -> tuple[Any, ...]:
        name = _format_name(self.format, self.group, self.zero_point)
        library = find_library(self._like)
        like = self._like if library and library.module else None
        state = name, self._shape, self._packed.parts(), self.device, like
        return self._restore, (_PICKLE_VERSION, *state)

    def __repr__(self) -> str:
        groups = f"groups of {self.group}{' with zero points' * self.zero_point}"
        return (
            f"<onchip.QuantizedWeights {self.format} {list(self._shape)}, {groups}, {self.device}>"
        )

    @classmethod
    def _restore(cls, version: int, *state: Any) -> QuantizedWeights:
        if version != _PICKLE_VERSION:
            raise ValueError(f"these weights were pickled in version {version}; upgrade onchip")
        name, shape, parts, device, like = state
        home = _open(device)
        return cls._new(
            _native.PackedWeights.from_parts(name, shape, parts, home), home.location, like
        )

    @classmethod
    def _new(cls, packed: _native.PackedWeights, location: int, like: Any) -> QuantizedWeights:
        self = cls.__new__(cls)
        self._packed, self._location, self._shape, self._like = packed, location, packed.shape, like
        self._key, self._copies = secrets.token_hex(8), {}
        _BY_KEY[self._key] = self
        if location != HOST:
            weakref.finalize(self, _streams.release, location, packed).atexit = False
        return self

    def _for_call(self, location: int, staged: _native.Device | None) -> _native.PackedWeights:
        """What a call on arrays at `location` reads, if they are sent to the device `staged`."""
        if location == self._location and staged is None:
            return self._packed
        if staged is None:
            raise ValueError(
                f"w is on {self.device}, but x is on {place(location)}; "
                f"move it with w.to({place(location)!r})"
            )
        if staged.location == self._location:
            return self._packed
        if staged not in self._copies:
            self._copies[staged] = self._packed.copy_to(staged)
        return self._copies[staged]

    def _dequantize(self, library: Library, like: Any) -> Any:
        raw = library.describe("like", like)
        out = library.empty(raw, self._shape, "f32")
        self._packed.dequantize(find_queue(library, raw, (None, current_limits())), out)
        return library.deliver(out)


def find(key: str) -> QuantizedWeights:
    """The weights that a call names."""
    try:
        return _BY_KEY[key]
    except KeyError:
        raise ValueError(
            "the quantised weights that this graph was traced with are gone; keep them alive, "
            "and trace it again in each process"
        ) from None


def _open(which: int | str) -> _native.Device:
    _streams.free_released()
    return open_device(which, current_limits())


def _format_name(width: str, group: int, zero_point: bool) -> str:
    return f"{width}-g{group}{'-zp' * zero_point}"


def _as_bytes(blocks: Any) -> memoryview:
    try:
        data = memoryview(blocks)
    except (TypeError, ValueError):
        raise TypeError(
            f"blocks is a {type(blocks).__name__}; give bytes or a uint8 array"
        ) from None
    if data.itemsize != 1:
        raise TypeError(
            f"blocks has elements of {data.itemsize} bytes; give bytes or a uint8 array"
        )
    return data
