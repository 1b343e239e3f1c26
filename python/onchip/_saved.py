"""KV caches in files."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import Any, Literal

from . import _native
from ._options import whole_number

Path = str | os.PathLike[str]
Codec = Literal["none", "lz4", "snappy", "zstd"]


@dataclasses.dataclass(frozen=True)
class SaveReport:
    """What a save wrote."""

    __module__ = "onchip"

    raw_bytes: int
    """The keys and values before they were packed. Shared tokens count once."""
    file_bytes: int

    @property
    def ratio(self) -> float:
        """The raw bytes over the file's."""
        return self.raw_bytes / self.file_bytes


class SavedKv:
    """A file that `KvCache.save` wrote, opened to be looked at and restored.

    Opening checks all but the chunks, which a restore checks.

    Args:
        path: The file.
        tokens: Keeps only so many of each sequence's first tokens. The file stays as it is.

    Attributes:
        format: With `kv_heads`, `head_dim`, `value_dim` and `layers`, what a cache must have.
        lengths: The tokens of each sequence, in the order in which they were saved.
        metadata: What the save was given.

    Raises:
        ValueError: It is damaged, truncated, of a later version or of another kind.
        OSError: It cannot be read.
    """

    __module__ = "onchip"

    def __init__(self, path: Path, *, tokens: int | None = None) -> None:
        most = sys.maxsize if tokens is None else whole_number("tokens", tokens, 0)
        self._native = _native.SavedKv(path, most)
        self.format, sizes, self.lengths, self.metadata = self._native.describe()
        self.kv_heads, self.head_dim, self.value_dim, self.layers = sizes

    def pages(self, page_size: int = 16) -> int:
        """The free pages of this size that restoring it takes."""
        return self._native.pages(whole_number("page_size", page_size, 1))

    def __repr__(self) -> str:
        return f"<onchip.SavedKv {self.format}, {len(self.lengths)} sequences>"


def opened_file(file: SavedKv | Path) -> _native.SavedKv:
    return (file if isinstance(file, SavedKv) else SavedKv(file))._native


def codec_name(codec: Any) -> str:
    if not isinstance(codec, str):
        raise TypeError(f"codec is {codec!r}; give 'none', 'lz4', 'snappy' or 'zstd'")
    return codec


def save_options(codec: Any, metadata: Any) -> tuple[str, bytes]:
    if not isinstance(metadata, bytes | bytearray | memoryview):
        raise TypeError(f"metadata is a {type(metadata).__name__}; give bytes")
    return codec_name(codec), bytes(metadata)
