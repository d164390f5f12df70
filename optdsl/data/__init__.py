"""Data from Python and from files, as arrays, sparse arrays and tables."""

from optdsl.data.binding import as_data
from optdsl.data.images import IMAGE_SUFFIXES, write_image
from optdsl.data.libsvm import Labelled
from optdsl.data.reading import read
from optdsl.data.sharded import Sharded
from optdsl.data.table import Table
from optdsl.data.writing import write_atomically

__all__ = [
    "IMAGE_SUFFIXES",
    "Labelled",
    "Sharded",
    "Table",
    "as_data",
    "read",
    "write_atomically",
    "write_image",
]
