"""One sequence's cache, of which only the latest tokens stay in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _native, _serving, _streams
from ._arrays import library_of, require
from ._arrays.base import DTYPE, SHAPE, Library
from ._devices import current_limits, open_device
from ._options import format_name, number, whole_number, window_sides
from ._resident import Resident
from ._rope import Rope, native_rope
from ._saved import Codec, Path, SavedKv, SaveReport, codec_name, opened_file, save_options


class SpillingKvCache(Resident):
    """The keys and values of one sequence that may be larger than memory.

    The latest tokens stay on the device. Earlier ones go to a nameless file in packed chunks, which
    attention reads back one at a time, so every query still sees every key. Calls wait for the
    device, and cannot be captured in a graph.

    Args:
        format: With `kv_heads`, `head_dim`, `layers`, `value_dim`, `max_length` and `device`, as
            for a `KvCache`.
        memory_budget: The most bytes of keys and values in memory, with the buffers that they pass
            through. One that is too small is refused, with the least that would do.
        codec: How chunks are packed.
        folder: Where the file goes. The default is the temporary folder, which may be memory.
    """

    __module__ = "onchip"

    def __init__(
        self,
        format: Any,
        kv_heads: int,
        head_dim: int,
        *,
        memory_budget: int,
        layers: int = 1,
        value_dim: int | None = None,
        max_length: int | None = None,
        codec: Codec = "lz4",
        folder: Path | None = None,
        device: Any = "cpu",
    ) -> None:
        value_dim = head_dim if value_dim is None else value_dim
        named = {
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "value_dim": value_dim,
            "layers": layers,
        }
        sizes = [whole_number(name, size, 1) for name, size in named.items()]
        longest = None if max_length is None else whole_number("max_length", max_length, 1)
        spill = whole_number("memory_budget", memory_budget, 0), codec_name(codec), folder
        opened = open_device(str(device), current_limits())
        _streams.free_released()
        self._native = _native.SpillingKvCache(opened, format_name(format), sizes, longest, spill)
        self._value_dim = sizes[2]
        super().__init__(opened.location, self._native)

    def append(self, k: Any, v: Any, *, layer: int = 0, rope: Rope | None = None) -> None:
        """Adds ``[1, tokens, kv_heads, size]`` to one layer, turning the keys if `rope` is given.

        Raises:
            OSError: The disk is full, or failed. The layer has the tokens that it had.
        """
        library = library_of("k", k)
        require(library, "v", v)
        arguments = library, whole_number("layer", layer, 0), k, v, native_rope(rope)
        _serving.infer(library, self._append, (k, v), arguments)

    def attention(
        self,
        q: Any,
        *,
        layer: int = 0,
        window: Sequence[int | None] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        rope: Rope | None = None,
    ) -> Any:
        """Causal attention of a layer's last tokens, ``q [1, queries, heads, head_dim]``.

        The options are as in `attention`. Of `window`, only the left side matters.
        """
        library = library_of("q", q)
        scores = (
            None if window is None else window_sides(window)[0],
            None if scale is None else number("scale", scale),
            None if softcap is None else number("softcap", softcap),
        )
        arguments = library, whole_number("layer", layer, 0), q, scores, native_rope(rope)
        return _serving.infer(library, self._attend, (q,), arguments)

    def truncate(self, length: int) -> None:
        """Keeps at most the first `length` tokens of every layer."""
        with self._lock:
            self._native.truncate(self._queue(False), whole_number("length", length, 0))

    def save(self, path: Path, *, codec: Codec = "lz4", metadata: bytes = b"") -> SaveReport:
        """As `KvCache.save`, with the tokens that every layer has."""
        options = save_options(codec, metadata)
        with self._lock:
            return SaveReport(*self._native.save(self._queue(False), path, options))

    def restore(self, file: SavedKv | Path) -> None:
        """Replaces its tokens with a file's one sequence. A damaged chunk leaves it empty."""
        saved = opened_file(file)
        with self._lock:
            self._native.restore(self._queue(False), saved)

    @property
    def length(self) -> int:
        """The tokens that every layer has."""
        return self._figure(0)

    @property
    def nbytes(self) -> int:
        """The most memory that it takes for keys and values."""
        return self._figure(1)

    @property
    def spilled_tokens(self) -> int:
        """The tokens that every layer has on disk."""
        return self._figure(2)

    @property
    def spilled_bytes(self) -> int:
        """The size of its file."""
        return self._figure(3)

    def __repr__(self) -> str:
        tokens = f"{self.spilled_tokens} of {self.length} tokens on disk"
        return f"<onchip.SpillingKvCache on {self.device}, {tokens}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a SpillingKvCache cannot be pickled or copied; save it instead")

    def _figure(self, index: int) -> int:
        with self._lock:
            return self._native.figures()[index]

    def _append(self, library: Library, layer: int, k: Any, v: Any, rope: Any) -> None:
        new = library.describe("k", k), library.describe("v", v)
        with self._lock:
            self._native.append(self._queue_for(library, new[0]), layer, new, rope)

    def _attend(self, library: Library, layer: int, q: Any, scores: Any, rope: Any) -> Any:
        first = library.describe("q", q)
        out = library.empty(first, (*(*first[SHAPE],)[:-1], self._value_dim), first[DTYPE])
        with self._lock:
            self._native.attention(self._queue_for(library, first), layer, first, scores, rope, out)
        return library.deliver(out)
