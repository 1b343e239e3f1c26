"""Passing tensors to the next rank, and making sure that a failure reaches every rank."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

KEYS, GRADIENTS, _NEVER_SENT = 1, 2, 3
"""Tags, which keep transfers that are under way together apart."""


@contextlib.contextmanager
def _naming_a_lost_rank() -> Iterator[None]:
    """A back end's own error speaks only of its sockets."""
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RuntimeError(
            "ring attention could not reach another rank, which may have died, failed or timed "
            f"out; the group is now unusable ({error})"
        ) from error


class Ring:
    """This rank's place in a process group."""

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "there is no process group; call torch.distributed.init_process_group first"
            )
        self.rank: int = dist.get_rank(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group; call only from the group's ranks")
        self.group: Any = dist.group.WORLD if group is None else group
        self.size: int = dist.get_world_size(group)

    def pass_on(self, tensor: Tensor, tag: int) -> Callable[[], Tensor]:
        """Starts sending a tensor to the next rank. The result waits for the previous rank's."""
        sent = tensor.to(self._carrier(tensor.device))
        received = torch.empty_like(sent)
        operations = [
            dist.P2POp(dist.isend, sent, self._peer(1), self.group, tag),
            dist.P2POp(dist.irecv, received, self._peer(-1), self.group, tag),
        ]
        with _naming_a_lost_rank():
            transfers, device = dist.batch_isend_irecv(operations), tensor.device

        def wait() -> Tensor:
            with _naming_a_lost_rank():
                for transfer in transfers:
                    transfer.wait()
            return operations[1].tensor.to(device)

        return wait

    def agree(self, call: str | None, device: torch.device) -> None:
        """Checks that every rank describes its call alike. None is a call that was refused."""
        if self.size == 1:
            return
        digest = hashlib.sha256(call.encode()).digest()[:7] if call else b""
        mine = torch.tensor([int.from_bytes(digest, "little")], device=self._carrier(device))
        gathered = [torch.empty_like(mine) for _ in range(self.size)]
        with self.breaking_on_failure(), _naming_a_lost_rank():
            dist.all_gather(gathered, mine, group=self.group)
            first, *rest = everyone = torch.cat(gathered).tolist()
        if call is not None and 0 in everyone:
            raise ValueError(f"rank {everyone.index(0)} refused its arguments; see its error")
        if call is not None and any(other != first for other in rest):
            rank = next(rank for rank, other in enumerate(everyone) if other != everyone[self.rank])
            raise ValueError(
                f"rank {rank} was given other shapes, types or options than this rank's {call}; "
                "give every rank the same"
            )

    @contextlib.contextmanager
    def breaking_on_failure(self) -> Iterator[None]:
        """Closes this rank's connections if it fails, so that the others stop waiting for it."""
        try:
            yield
        except BaseException:
            if self.size > 1:
                self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._has("gloo"):
            # Gloo has no call for it, but it closes every connection when a wait times out.
            for step in range(1, self.size):
                with contextlib.suppress(RuntimeError):
                    never: Any = dist.irecv(
                        torch.empty(1, device="cpu"), self._peer(step), self.group, _NEVER_SENT
                    )
                    never.wait(datetime.timedelta(milliseconds=1))
        if self._has("nccl") and hasattr(self.group, "abort"):
            with contextlib.suppress(RuntimeError):
                self.group.abort()

    def _carrier(self, device: torch.device) -> torch.device:
        """Where a tensor must be to be sent. Gloo sends only from the host."""
        if self._has("nccl") and (device.type == "cuda" or not self._has("gloo")):
            return device if device.type == "cuda" else torch.device("cuda")
        return torch.device("cpu") if self._has("gloo") else device

    def _has(self, backend: str) -> bool:
        return backend in dist.get_backend_config(self.group)

    def _peer(self, step: int) -> int:
        return dist.get_global_rank(self.group, (self.rank + step) % self.size)
