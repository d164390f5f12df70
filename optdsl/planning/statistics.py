"""Statistics of a model's data, from a sample small enough to cost nothing."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from optdsl.analysis import NormalForm
from optdsl.arrays import Array
from optdsl.data import Table
from optdsl.expressions import Data, Parameter
from optdsl.expressions.values import Deferred
from optdsl.operators import Operator

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 2000, 100


def describe_data(form: NormalForm) -> dict[str, str]:
    """A line for each named array and param."""
    nodes = {node.words(): node for node in form.model.nodes if isinstance(node, Data) and node.ndim == 2}
    named = {
        name: node for name, node in form.model.names.items() if node.is_constant
    } | form.model.parameters
    nodes = {name: node for name, node in nodes.items() if all(node is not other for other in named.values())}
    return {
        name: _describe(form.values.stored(node))
        for name, node in (named | nodes).items()
        if node.ndim or isinstance(node, Parameter)
    }


def _describe(value: Array) -> str:
    if isinstance(value, Operator | Deferred | str):
        return str(value)
    if isinstance(value, list):
        return f"{len(value):,} index lists"
    size = " × ".join(f"{length:,}" for length in value.shape)
    if isinstance(value, Table):
        return f"table, {size}"
    if value.dtype.kind not in "biuf" or not np.prod(value.shape):
        return f"{size} of {value.dtype}"
    if not value.ndim:
        return f"{value:.6g}"
    if value.ndim != 2:
        return f"{size} entries from {value.min():.4g} to {value.max():.4g}"
    if sp.issparse(value):
        share = value.nnz / np.prod(value.shape, dtype=float)
        form = f"sparse {value.format.upper()}, {value.nnz:,} nonzeros ({100 * share:.2g}%)"
    else:
        form = f"dense {value.dtype}, by {'columns' if value.flags.fnc else 'rows'}"
    return f"{size}, {form}{_conditioning(value)}"


def _conditioning(matrix: Array) -> str:
    """The spread of the columns' norms, and the condition number of some neighbours at unit norm."""
    sample = matrix[:: -(-matrix.shape[0] // _SAMPLED_ROWS)]
    sample = sample[:, : min(_SAMPLED_COLUMNS, max(sample.shape[0] // 2, 1))].astype(float)
    gram = (sample.T @ sample).toarray() if sp.issparse(sample) else sample.T @ sample
    norms = np.sqrt(gram.diagonal())
    used = norms > 0
    if not used.any() or not np.isfinite(gram).all():
        return ""
    strengths = np.linalg.eigvalsh((gram / np.outer(norms + ~used, norms + ~used))[np.ix_(used, used)])
    condition = f"{np.sqrt(strengths[-1] / strengths[0]):.3g}" if strengths[0] > 1e-14 else "above 1e7"
    spread = norms.max() / norms[used].min()
    return f"; in a sample, column norms vary {spread:.3g}-fold and condition is {condition}"
