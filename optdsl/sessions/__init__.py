"""Where the work on shards of rows runs: on this process's threads, or on a Dask cluster."""

from optdsl.sessions.session import Session, current, is_remote, placed, set_aside
from optdsl.sessions.store import Job, Piece

__all__ = ["Job", "Piece", "Session", "current", "is_remote", "placed", "set_aside"]
