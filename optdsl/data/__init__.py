"""Data from Python and from files, as arrays, sparse arrays and tables."""

from optdsl.data.binding import as_data
from optdsl.data.table import Table

__all__ = ["Table", "as_data"]
