"""Passes over a stored matrix, in whatever layout and type it came, without copying it whole."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from optdsl.arrays import Array, is_scalar, spread


def product(entries: Array, x: Array, transposed: bool = False) -> Array:
    return (entries.T if transposed else entries) @ x


def gather_columns(entries: Array, index: Array) -> Array:
    return entries[:, index].tocsc() if sp.issparse(entries) else entries[:, index].astype(float)


def column_squares(entries: Array, weights: Array) -> Array:
    return (entries * entries).T @ spread(weights, entries.shape[0])


def gram(entries: Array, weights: Array) -> Array:
    scaled = scale_rows(entries, np.sqrt(weights))
    return (scaled.T @ scaled).toarray() if sp.issparse(scaled) else scaled.T @ scaled


def scale_rows(entries: Array, scale: Array) -> Array:
    if is_scalar(scale):
        return entries * float(scale)
    if not sp.issparse(entries):
        return entries * scale[:, None]
    rows = scale[entries.indices] if entries.format == "csc" else np.repeat(scale, np.diff(entries.indptr))
    return type(entries)((entries.data * rows, entries.indices, entries.indptr), shape=entries.shape)
