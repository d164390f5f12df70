"""A model as sums over rows, which stay on their shards, and a centre that holds all its other parts."""

from optdsl.analysis.shards.splitting import Split, split, split_in_memory
from optdsl.analysis.shards.sums import Spot, Sums

__all__ = ["Split", "Spot", "Sums", "split", "split_in_memory"]
