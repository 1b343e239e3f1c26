"""A paged KV cache that owns its memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from . import _native, _serving, _streams
from ._arrays import library_of, require
from ._arrays.base import Library
from ._attention import attention
from ._devices import current_limits, open_device
from ._native import SequenceId
from ._options import format_name, whole_number
from ._resident import Resident
from ._rope import Rope, native_rope
from ._saved import Codec, Path, SavedKv, SaveReport, opened_file, save_options

Batch = SequenceId | Iterable[SequenceId]

_OWN_KEYWORDS = frozenset(("page_table", "kv_lengths", "cu_seqlens_q", "cu_seqlens_k", "device"))


class KvCache(Resident):
    """The keys and values of many sequences, in pages that it owns and that forks share.

    It takes NumPy arrays and PyTorch tensors. A cache on a GPU works on PyTorch's current stream,
    and sends host arrays there and their results back. A call that is refused changes nothing, and
    calls may come from many threads.

    Args:
        format: ``"f32"``, ``"f16"``, ``"bf16"``, ``"fp8"``, ``"fp8-e5m2"``, ``"int16"``,
            ``"int8"`` or ``"int4"``, whatever the type of the arrays that come in.
        kv_heads: The heads of keys and values.
        head_dim: The size of a key head.
        pages: How many pages to allocate. A page holds its tokens in every layer.
        layers: How many layers share the page table.
        page_size: The tokens in a page: a power of two from 1 to 256.
        value_dim: The size of a value head, if it differs.
        max_length: The most tokens in one sequence, which sets the width of the page table. By
            default a sequence may fill the cache.
        device: ``"cpu"``, ``"cuda[:N]"``, ``"wgpu[:N]"`` or ``"auto"``.
    """

    __module__ = "onchip"

    def __init__(
        self,
        format: Any,
        kv_heads: int,
        head_dim: int,
        *,
        pages: int,
        layers: int = 1,
        page_size: int = 16,
        value_dim: int | None = None,
        max_length: int | None = None,
        device: Any = "cpu",
    ) -> None:
        named = {
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "value_dim": head_dim if value_dim is None else value_dim,
            "layers": layers,
            "page_size": page_size,
            "pages": pages,
        }
        sizes = [whole_number(name, size, 1) for name, size in named.items()]
        _, _, self._value_dim, self._layers, self._page_size, self._pages = sizes
        longest = None if max_length is None else whole_number("max_length", max_length, 1)
        opened = open_device(str(device), current_limits())
        _streams.free_released()
        self._native = _native.KvCache(opened, format_name(format), sizes, longest)
        super().__init__(opened.location, self._native)
        self._batch: list[SequenceId] = []
        self._step_number = 0

    def add_sequence(self) -> SequenceId:
        """Starts an empty sequence, which holds no page yet."""
        with self._lock:
            return self._native.add_sequence()

    def fork(self, sequence: SequenceId) -> SequenceId:
        """Starts a sequence with the tokens of another, whose pages it shares until they differ."""
        with self._lock:
            return self._native.fork(_checked(sequence))

    def truncate(self, sequence: SequenceId, length: int) -> None:
        """Keeps a sequence's first `length` tokens."""
        with self._lock:
            self._native.truncate(_checked(sequence), whole_number("length", length, 0))

    def free(self, sequence: SequenceId) -> None:
        """Forgets a sequence, and frees the pages that no other holds."""
        with self._lock:
            self._native.free(_checked(sequence))

    def length(self, sequence: SequenceId) -> int:
        """How many tokens a sequence has, reserved ones included."""
        with self._lock:
            return self._native.length(_checked(sequence))

    def append(self, sequences: Batch, k: Any, v: Any, *, rope: Rope | None = None) -> None:
        """Adds as many tokens to each sequence, turning the keys if `rope` is given.

        `k` and `v` are ``[batch, tokens, kv_heads, size]`` or, for several layers, lists of those.

        Raises:
            MemoryError: Too few pages are free.
        """
        keys, values = (list(x) if isinstance(x, list | tuple) else [x] for x in (k, v))
        if not keys or len(keys) != len(values):
            raise ValueError(
                f"k has {len(keys)} layers and v has {len(values)}; give {self._layers} of each"
            )
        library = library_of("k", keys[0])
        for name, arrays in (("k", keys), ("v", values)):
            for array in arrays:
                require(library, name, array)
        arguments = library, _batch(sequences), keys, values, native_rope(rope)
        _serving.infer(library, self._append, keys + values, arguments)

    def attention(self, sequences: Batch, q: Any, *, layer: int = 0, **options: Any) -> Any:
        """Attention of each sequence's last tokens, ``q [batch, queries, heads, head_dim]``.

        `options` are those of `onchip.attention`, such as ``causal``, ``rope`` and ``return_lse``.
        """
        batch = _batch(sequences)
        with self._lock:
            if batch != self._batch or not self._native.has_step:
                self.reserve(batch, 0)
            return self._attend(layer, q, options)

    def reserve(self, sequences: Batch, tokens: int | Sequence[int] = 1) -> KvStep:
        """Makes room for new tokens, by one count or by one for each sequence, and starts a step.

        The lengths grow at once, and the new slots hold stale data until the step has written each
        layer. It does not wait for a GPU, but it cannot be captured in a graph.

        Raises:
            MemoryError: Too few pages are free.
        """
        batch = _batch(sequences)
        counts = _counts(tokens, len(batch))
        with self._lock:
            self._native.reserve(self._queue(False), batch, counts)
            self._begin(batch)
            return KvStep(self, self._step_number)

    def save(
        self, sequences: Batch, path: Path, *, codec: Codec = "lz4", metadata: bytes = b""
    ) -> SaveReport:
        """Writes sequences to a file, whole or not at all. What they share is written once.

        It replaces an earlier cache or an empty file, but nothing else. `metadata` is up to 64 MiB
        of the caller's own, such as the tokens and the model that they went through.

        Raises:
            OSError: The file cannot be written. Any earlier one is as it was.
        """
        batch, options = _batch(sequences), save_options(codec, metadata)
        with self._lock:
            return SaveReport(*self._native.save(self._queue(False), batch, path, options))

    def restore(self, file: SavedKv | Path) -> list[SequenceId]:
        """Adds a file's sequences, which share pages again, in the order in which they were saved.

        Raises:
            ValueError: The file is damaged, of another kind, or of a cache of another shape.
            MemoryError: Too few pages are free.
        """
        saved = opened_file(file)
        with self._lock:
            return self._native.restore(self._queue(False), saved)

    @property
    def format(self) -> str:
        """How the tokens are stored."""
        with self._lock:
            return self._native.format

    @property
    def layers(self) -> int:
        """How many layers it holds."""
        return self._layers

    @property
    def page_size(self) -> int:
        """The tokens in a page."""
        return self._page_size

    @property
    def max_length(self) -> int:
        """The most tokens that one sequence can have."""
        with self._lock:
            return self._native.max_length

    @property
    def pages(self) -> int:
        """How many pages it has in all."""
        return self._pages

    @property
    def free_pages(self) -> int:
        """The pages that no sequence holds."""
        with self._lock:
            return self._native.free_pages

    @property
    def used_pages(self) -> int:
        """The pages that some sequence holds. A shared page counts once."""
        return self._pages - self.free_pages

    @property
    def nbytes(self) -> int:
        """The device memory that it holds: every page, and the tables of the batches so far."""
        with self._lock:
            return self._native.nbytes

    def __repr__(self) -> str:
        used = f"{self.used_pages} of {self._pages} pages used"
        return f"<onchip.KvCache {self.format} on {self.device}, {used}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a KvCache cannot be pickled or copied; fork its sequences instead")

    def _begin(self, batch: list[SequenceId]) -> None:
        self._batch = batch
        self._step_number += 1

    def _append(
        self,
        library: Library,
        batch: list[SequenceId],
        keys: list[Any],
        values: list[Any],
        rope: _native.Rope | None,
    ) -> None:
        describe = library.describe
        layers = [(describe("k", k), describe("v", v)) for k, v in zip(keys, values, strict=True)]
        with self._lock:
            self._native.append(self._queue_for(library, layers[0][0]), batch, layers, rope)
            self._begin(batch)

    def _write(self, library: Library, layer: int, k: Any, v: Any, rope: Any) -> None:
        new = library.describe("k", k), library.describe("v", v)
        self._native.write(self._queue_for(library, new[0]), layer, new, native_rope(rope))

    def _attend(self, layer: int, q: Any, options: dict[str, Any]) -> Any:
        if not _OWN_KEYWORDS.isdisjoint(options):
            name = min(_OWN_KEYWORDS.intersection(options))
            raise TypeError(f"a KvCache supplies {name} itself; leave it out")
        index = whole_number("layer", layer, 0)
        source = _serving.Layer(self._native, index, self._value_dim, self._queue_for)
        return attention(q, source, source, **options)


class KvStep:
    """A batch of a `KvCache` with room for its new tokens, as `KvCache.reserve` returns it.

    Its methods only launch kernels, so a CUDA graph can capture them and be replayed after each
    later `reserve` of as many sequences and tokens. Keep the cache for as long as the graph.

    A step ends when the cache turns to another, or one of its sequences is forked, truncated or
    freed. Using it then is a `ValueError`.
    """

    __module__ = "onchip"

    def __init__(self, cache: KvCache, number: int) -> None:
        self._cache, self._number = cache, number

    def write(self, layer: int, k: Any, v: Any, *, rope: Rope | None = None) -> None:
        """Stores one layer's new keys and values, turning the keys if `rope` is given.

        They are ``[batch, tokens, kv_heads, size]``, or end to end as ``[tokens, kv_heads, size]``.
        """
        library = library_of("k", k)
        require(library, "v", v)
        index = whole_number("layer", layer, 0)
        with self._cache._lock:
            self._check()
            _serving.infer(library, self._cache._write, (k, v), (library, index, k, v, rope))

    def attention(self, layer: int, q: Any, **options: Any) -> Any:
        """Attention over one layer, with `q` laid out as `write` takes `k`.

        `options` are those of `onchip.attention`, such as ``causal``, ``rope`` and ``return_lse``.
        """
        with self._cache._lock:
            self._check()
            return self._cache._attend(layer, q, options)

    def _check(self) -> None:
        if self._cache._step_number != self._number:
            raise ValueError(
                "this step has ended, because the cache has begun another; "
                "finish each step before the next, also across threads"
            )


def _checked(sequence: Any) -> SequenceId:
    if type(sequence) is not SequenceId:
        raise TypeError(
            f"a sequence is a {type(sequence).__name__}; give what add_sequence or fork returned"
        )
    return sequence


def _batch(sequences: Batch) -> list[SequenceId]:
    if isinstance(sequences, Iterable):
        return [_checked(sequence) for sequence in sequences]
    return [_checked(sequences)]


def _counts(tokens: Any, sequences: int) -> list[int]:
    if isinstance(tokens, Iterable) and getattr(tokens, "ndim", 1) > 0:
        return [whole_number("each count of tokens", count, 0) for count in tokens]
    return [whole_number("tokens", tokens, 0)] * sequences
