"""A `Picture` as compiled code sees it: the steps and values of one pixel and of its two edges.

The costs' fields travel as one tuple. A field that is equal for all pixels is a number in it, and the
generated readers index only the others, so a model pays for just the arrays that it has. Index k counts
along lines.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from optdsl.analysis.picture import Edges
from optdsl.analysis.separable import Separable
from optdsl.arrays import Array, compact, is_scalar
from optdsl.atoms import Opposite
from optdsl.codegen import Source, slot, unbound, vector_kernel

_READERS = {"quadratic_of": 3, "bounds_of": 2, "atom_of": 3, "edges_of": 3}  # and how many fields each gives


@slot
def quadratic_of(fields: Any, k: Any) -> tuple[float, float, float]:
    """ridge, centre, linear"""
    raise NotImplementedError


@slot
def bounds_of(fields: Any, k: Any) -> tuple[float, float]:
    raise NotImplementedError


@slot
def atom_of(fields: Any, k: Any) -> tuple[float, float, float]:
    """weight, scale, shift"""
    raise NotImplementedError


@slot
def edges_of(fields: Any, k: Any) -> tuple[float, float, float]:
    """down, across, scale"""
    raise NotImplementedError


@slot
def pixel_atom_prox(fields: Any, k: Any, t: float, step: float) -> float:
    raise NotImplementedError


@slot
def pixel_atom_value(fields: Any, k: Any, t: float) -> float:
    raise NotImplementedError


@slot
def edge_atom_prox(fields: Any, k: Any, t: float, step: float) -> float:
    raise NotImplementedError


@slot
def edge_atom_value(fields: Any, k: Any, t: float) -> float:
    raise NotImplementedError


@slot
def through_atom(fields: Any, k: Any, z: float, step: float) -> float:
    raise NotImplementedError


@slot
def edge_step(fields: Any, k: Any, p: float, q: float, step: float) -> tuple[float, float]:
    """The prox of the conjugate of pixel k's edge cost, at the duals p (down) and q (across)."""
    raise NotImplementedError


@slot
def edge_values(fields: Any, k: Any, a: float, b: float, p: float, q: float, step: float) -> Any:
    """The cost of the differences a and b, and its conjugate at what `edge_step` makes of p and q."""
    raise NotImplementedError


@vector_kernel
def reciprocal(number: float) -> Any:
    return np.float32(1) / number  # a plain 1 would make single precision double


@vector_kernel
def weighted_atom_prox(fields: Any, k: Any, z: float, step: float) -> float:
    weight, scale, shift = atom_of(fields, k)
    moved = shift + pixel_atom_prox(fields, k, scale * (z - shift), step * weight * scale * scale) / scale
    return moved if weight > 0 else z


@vector_kernel
def no_atom_prox(fields: Any, k: Any, z: float, step: float) -> float:
    return z


@vector_kernel
def pixel_step(fields: Any, k: Any, x: float, pull: float, firmness: float) -> float:
    """The z that minimises pixel k's cost - pull * z + firmness/2 * (z - x)²."""
    ridge, centre, linear = quadratic_of(fields, k)
    lower, upper = bounds_of(fields, k)
    step = reciprocal(firmness + ridge)
    z = through_atom(fields, k, x + step * (pull - linear + ridge * (centre - x)), step)
    return min(max(z, lower), upper)


@vector_kernel
def pixel_value(fields: Any, k: Any, x: float) -> float:
    ridge, centre, linear = quadratic_of(fields, k)
    weight, scale, shift = atom_of(fields, k)
    own = weight * pixel_atom_value(fields, k, scale * (x - shift))
    return linear * x + 0.5 * ridge * (x - centre) * (x - centre) + (own if weight > 0 else 0.0)


@vector_kernel
def into_ball(squares: float, radius: float) -> Any:
    """The factor that brings a vector with this sum of squares into the ball."""
    size = math.sqrt(squares)
    return radius / size if size > radius else np.float32(1)


@vector_kernel
def norm_step(fields: Any, k: Any, p: float, q: float, step: float) -> tuple[float, float]:
    factor = into_ball(p * p + q * q, edges_of(fields, k)[0])
    return factor * p, factor * q


@vector_kernel
def norm_values(fields: Any, k: Any, a: float, b: float, p: float, q: float, step: float) -> Any:
    return edges_of(fields, k)[0] * math.sqrt(a * a + b * b), 0.0


@vector_kernel
def cone_step(fields: Any, k: Any, p: float, q: float, step: float) -> tuple[float, float]:
    """For an even atom of degree 1, whose conjugate is the indicator of an interval."""
    down, across, _ = edges_of(fields, k)
    return min(max(p, -down), down), min(max(q, -across), across)


@vector_kernel
def cone_values(fields: Any, k: Any, a: float, b: float, p: float, q: float, step: float) -> Any:
    down, across, _ = edges_of(fields, k)
    return down * abs(a) + across * abs(b), 0.0


@vector_kernel
def moreau_step(fields: Any, k: Any, p: float, q: float, step: float) -> tuple[float, float]:
    down, across, scale = edges_of(fields, k)
    rate = scale / step
    return (
        p - edge_atom_prox(fields, k, rate * p, rate * scale * down) / rate,
        q - edge_atom_prox(fields, k, rate * q, rate * scale * across) / rate,
    )


@vector_kernel
def moreau_values(fields: Any, k: Any, a: float, b: float, p: float, q: float, step: float) -> Any:
    """The new duals are slopes of the cost at what the prox took from the old, which gives the conjugate."""
    down, across, scale = edges_of(fields, k)
    new_p, new_q = moreau_step(fields, k, p, q, step)
    s, t = (p - new_p) / step, (q - new_q) / step
    here = down * edge_atom_value(fields, k, scale * a) + across * edge_atom_value(fields, k, scale * b)
    there = down * edge_atom_value(fields, k, scale * s) + across * edge_atom_value(fields, k, scale * t)
    return here, new_p * s + new_q * t - there


class Fused:
    """The fields of the pixels' and edges' costs, and what fills the slots for them."""

    def __init__(
        self, pixels: Separable, edges: Edges, to_lines: Callable[[Array], Array] = np.asarray
    ) -> None:
        cost = next(iter(pixels.entry_costs), None)
        is_cone = edges.atom is not None and edges.atom.degree == 1
        slope = float(edges.atom.value(1.0)) if edges.atom is not None and is_cone else 1.0
        sign = -1 if cost and isinstance(cost.atom, Opposite) else 1
        atoms: list[Any] = [cost and getattr(cost.atom, "atom", cost.atom), None if is_cone else edges.atom]
        fields = [pixels.ridge, pixels.centre, pixels.linear, pixels.lower, pixels.upper]
        fields += [cost.weights, cost.scale, cost.shift] if cost else [0.0, 1.0, 0.0]
        fields += [slope * edges.down, slope * edges.across, edges.scale]
        fields += [setting for atom in atoms if atom for setting in atom.settings().values()]
        self._fields = [field if is_scalar(field) else to_lines(field) for field in map(compact, fields)]
        varying = tuple(not is_scalar(field) for field in self._fields)
        steps = (cone_step, cone_values) if is_cone else (moreau_step, moreau_values)
        step, values = steps if edges.atom else (norm_step, norm_values)
        kinds: list[Any] = [atom and type(atom) for atom in atoms]
        self.bindings = _generated(varying, kinds[0], kinds[1], sign) | {
            through_atom: weighted_atom_prox if cost else no_atom_prox,
            edge_step: step,
            edge_values: values,
        }

    def fields(self, dtype: Any) -> tuple[Array, ...]:
        return tuple(
            dtype(field) if is_scalar(field) else np.require(field, dtype, ["C", "W"])
            for field in self._fields
        )

    def magnitudes(self) -> list[float]:
        """The largest finite size in each field that is not zero."""
        sizes = (max(abs(np.min(field)), abs(np.max(field))) for field in self._fields)
        return [size for size in sizes if 0 < size < math.inf]


@cache
def _generated(varying: tuple[bool, ...], pixel_atom: Any, edge_atom: Any, sign: int) -> dict[Any, Source]:
    reads = (f"fields[{position}]" + "[k]" * varies for position, varies in enumerate(varying))
    found = {}
    for name, count in _READERS.items():
        text = f"def {name}(fields, k):\n    return {', '.join(next(reads) for _ in range(count))}\n"
        found[globals()[name]] = Source(text)
    for owner, atom in (("pixel", pixel_atom), ("edge", edge_atom)):
        names = tuple(field.name for field in dataclasses.fields(atom)) if atom else ()
        settings = "".join(f", {next(reads)}" for _ in names)
        for method, arguments in (("prox", "t, step"), ("value", "t")):
            name, own = f"{owner}_atom_{method}", f"{owner}_own_{method}"
            minus = "-" * (sign < 0 and (owner, method) == ("pixel", "value"))
            result = f"{minus}{own}({arguments}{settings})" if atom else "0.0"
            function = atom and unbound(getattr(atom, method), names)
            text = f"def {name}(fields, k, {arguments}):\n    return {result}\n"
            found[globals()[name]] = Source(text, {own: function}, identity=function)
    return found
