"""Spreading the work with Ray: only the base, or whole predictors."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ImportError('This needs the ray extra. In your clone of tta_plugin, run: pip install ".[ray]"')

from .replicas import OnRay
from .sharded import ShardedPredictor

__all__ = ["OnRay", "ShardedPredictor"]
