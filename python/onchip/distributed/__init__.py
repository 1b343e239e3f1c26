"""Attention over a sequence whose tokens are spread over the ranks of a process group."""

from ._attention import ring_attention
from ._layout import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
