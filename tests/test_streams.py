"""The order of a cache's streams, and of its freeing, on a stand-in for torch.cuda."""

import contextlib
import weakref
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

from onchip import _streams
from onchip._arrays.torch import LIBRARY


@pytest.fixture
def fake(monkeypatch):
    """Logs each wait. `current` is the stream's handle."""
    cuda = SimpleNamespace(current=0, capturing=False, log=[], device=contextlib.nullcontext)

    def current_stream(location):
        handle = cuda.current
        return SimpleNamespace(
            handle=handle, wait_stream=lambda other: cuda.log.append((handle, other.handle))
        )

    cuda.current_stream = current_stream
    cuda.is_current_stream_capturing = lambda: cuda.capturing
    cuda.synchronize = lambda location: cuda.log.append("wait for all")
    monkeypatch.setattr(_streams, "_torch_cuda", lambda: cuda)
    monkeypatch.setattr(_streams, "_unfreed", [])
    monkeypatch.setattr(type(LIBRARY), "stream", lambda self, location: cuda.current)
    return cuda


def test_a_new_stream_waits_for_the_last_unless_it_is_being_captured(fake):
    order = _streams.StreamOrder(0)
    for stream, capturing in ((0, False), (0, False), (7, False), (9, True), (0, False)):
        fake.current, fake.capturing = stream, capturing
        assert order.enter() == stream
    assert fake.log == [(7, 0), (0, 7)]


def test_memory_is_freed_after_a_wait_and_never_during_a_capture(fake):
    def memory():
        owner = set()
        weakref.finalize(owner, fake.log.append, "free")
        return owner

    fake.capturing = True
    _streams.release(0, memory())
    assert fake.log == []
    fake.capturing = False
    _streams.free_released()
    assert fake.log == ["wait for all", "free"]
