from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

_Raw: TypeAlias = tuple[int, str, int, tuple[int, ...], tuple[int, ...] | None, Any]
_Queue: TypeAlias = tuple[Device, int | None, bool, Callable[[int], _Raw] | None]
_Inputs: TypeAlias = tuple[_Raw, _Raw, _Raw, Sequence[_Raw | None] | None]
_Options: TypeAlias = tuple[
    bool, bool, tuple[int | None, int | None], float | None, float | None, float, int, bool
]

VERSION: str

@final
class Device:
    def __new__(
        cls,
        name: str,
        threads: int | None,
        family: str | None,
        shared_memory_limit: int | None,
        memory_reuse: bool,
    ) -> Device: ...
    @property
    def location(self) -> int: ...
    def info(self) -> dict[str, Any]: ...

@final
class Report:
    """Which kernel served a call, and the memory that it took."""

    @property
    def kernel(self) -> str: ...
    @property
    def family(self) -> str: ...
    @property
    def shared_bytes(self) -> int | None: ...
    @property
    def scratch_bytes(self) -> int: ...

@final
class Array:
    def __new__(cls, queue: _Queue, dtype: str, shape: Sequence[int]) -> Array: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def _address(self) -> int: ...
    def _wait(self) -> None: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...

def read_dlpack(capsule: object, location: int) -> _Raw: ...
def add_search_root(root: str) -> None: ...
def detect() -> list[str]: ...
def attention(
    queue: _Queue, inputs: _Inputs, options: _Options, out: _Raw, lse: _Raw | None
) -> Report: ...
def attention_backward(
    queue: _Queue,
    inputs: _Inputs,
    options: _Options,
    given: tuple[_Raw, _Raw, _Raw, _Raw | None],
    wanted: tuple[_Raw, _Raw, _Raw, _Raw | None, _Raw | None],
) -> Report: ...
def merge(queue: _Queue, parts: Sequence[tuple[_Raw, _Raw]], out: _Raw, lse: _Raw) -> None: ...
def warm(
    device: Device,
    dtype: str,
    head_dim: int,
    value_dim: int,
    bias: str | None,
    switches: Sequence[bool],
) -> Report: ...
