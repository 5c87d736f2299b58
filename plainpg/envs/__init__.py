"""Making, recording, batching and filming anybody's envs."""

from .batched.multi_agent import from_pettingzoo

__all__ = ["from_pettingzoo"]
