"""The parts of complex numbers, and the rules that leave only real operands under nonlinear functions.

After rewriting, every complex expression with an unknown is affine, and analysis reads it as pairs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from optdsl.arrays import Array, Shape
from optdsl.atoms.base import Atom, reduced_axes
from optdsl.atoms.euclidean import L2, GroupL1
from optdsl.atoms.exponential import Exp
from optdsl.atoms.powers import Abs, Square
from optdsl.errors import UnsupportedError
from optdsl.expressions import FUNCTIONS, Call, Expression, Function, Linear, Literal, Values, walk
from optdsl.expressions.arithmetic import Bilinear, Divide
from optdsl.expressions.spelling import operand_of, spelling
from optdsl.expressions.values import with_numbers
from optdsl.operators import MatrixFree, Operator, Selection


class OnPairs(Linear):
    on_pairs = True

    @classmethod
    def shape(cls, z: Expression) -> Shape:
        return z.shape

    @classmethod
    def gives_complex(cls, args: Sequence[Expression]) -> bool:
        return False


class Real(OnPairs):
    """The real part."""

    name = "real"
    position: ClassVar[int] = 0

    @classmethod
    def call(cls, *arguments: Any, **keywords: Any) -> Expression:
        call = super().call(*arguments, **keywords)
        (z,) = call.args
        return call if z.is_complex or z.is_constant else 0 * z if cls.position else z

    def value(self, z: Array) -> Array:
        return np.array(z.imag if self.position else z.real)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return Selection(2 * call.size, np.arange(self.position, 2 * call.size, 2))


class Imag(Real):
    """The imaginary part."""

    name, position = "imag", 1


class Conj(OnPairs):
    """The complex conjugate."""

    name = "conj"
    raw = True

    @classmethod
    def call(cls, *arguments: Any, **keywords: Any) -> Expression:
        call = super().call(*arguments, **keywords)
        return call if call.is_complex or call.is_constant else call.args[0]

    @classmethod
    def gives_complex(cls, args: Sequence[Expression]) -> bool:
        return args[0].is_complex

    def value(self, z: Any) -> Array:
        if isinstance(z, MatrixFree):
            return MatrixFree(z.operator.H.T)
        z = with_numbers(z)
        return z if isinstance(z, Operator) else z.conj()

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return Selection(2 * call.size, None, np.tile([1.0, -1.0], call.size))


class Parts(OnPairs):
    """Real and imaginary parts along a new last axis."""

    name = "parts(z)"

    @classmethod
    def shape(cls, z: Expression) -> Shape:
        return (*z.shape, 2)

    def value(self, z: Array) -> Array:
        return np.stack([z.real, z.imag], axis=-1)

    def operator(self, slot: int, call: Call, values: Values) -> Operator:
        return Selection(call.size)


class GroupsOfParts(Function):
    """Groups of an array's entries, as groups of its `Parts`."""

    name = "groups(G, shape)"
    raw = data_only = True
    structural = ("size",)
    size: Shape

    def value(self, listed: Any) -> list[Array]:
        groups, _ = GroupL1(listed).grouping(self.size)
        members = (2 * groups.members[:, None] + np.arange(2)).reshape(-1)
        return np.split(members, 2 * groups.starts[1:-1])


@spelling(Real, Imag)
def _part_of_a_conjugate(call: Call) -> Expression | None:
    if (z := operand_of(call.operands[0], Conj)) is None:
        return None
    return Real.call(z) if call.function is Real else -Imag.call(z)


@spelling(Abs)
def _modulus(call: Call) -> Expression | None:
    (z,) = call.operands
    return L2.call(Parts.call(z), axis=-1) if z.is_complex else None


@spelling(L2)
def _norm_of_parts(call: Call) -> Expression | None:
    (z,) = call.operands
    if not z.is_complex:
        return None
    axes = reduced_axes(z.ndim, getattr(call.settings.get("axis"), "value", None))
    return L2.call(Parts.call(z), axis=Literal((*axes, z.ndim) if len(axes) < z.ndim else None))


@spelling(GroupL1)
def _groups_of_parts(call: Call) -> Expression | None:
    (z,) = call.operands
    if not z.is_complex:
        return None
    groups = GroupsOfParts.call(call.settings["groups"], Literal(z.shape))
    return GroupL1.call(Parts.call(z), **{**call.settings, "groups": groups})


@spelling(Function)
def _by_modulus(call: Call) -> Expression | None:
    if call.is_complex or not issubclass(call.function, Atom):
        return None
    unknown = [z.is_complex and not z.is_constant for z in call.operands]
    if not any(unknown):
        return None
    if not call.function.even:
        raise UnsupportedError(f"{call.function.name} cannot take a complex unknown", "use real, imag or abs")
    moduli = (abs(z) if is_complex else z for z, is_complex in zip(call.operands, unknown, strict=True))
    return call.function.call(*moduli, **call.settings)


@spelling(Real, Imag, Parts)
def _in_real_arithmetic(call: Call) -> Expression | None:
    (root,) = call.operands
    if root.is_affine:
        return None
    known: dict[int, tuple[Expression, Expression]] = {}
    for node in walk([root], lambda node: node.is_complex and not node.is_affine):
        if isinstance(node, Call) and node.is_complex and not node.is_affine:
            operands = [known.get(id(z)) or (Real.call(z), Imag.call(z)) for z in node.operands]
            known[id(node)] = _parts_of_call(node, *operands)
    real, imaginary = known[id(root)]
    if call.function is Parts:
        return real[..., None] * np.array([1.0, 0.0]) + imaginary[..., None] * np.array([0.0, 1.0])
    return imaginary if call.function is Imag else real


def _parts_of_call(call: Call, *operands: tuple[Expression, Expression]) -> tuple[Expression, Expression]:
    function, (a, b), (c, d) = call.function, operands[0], operands[-1]
    if function is Conj:
        return a, -b
    if function is Square:
        return a * a - b * b, 2 * a * b
    if function is Exp:
        return Exp.call(a) * FUNCTIONS["cos"](b), Exp.call(a) * FUNCTIONS["sin"](b)
    if function is Divide:
        size = c * c + d * d
        return (a * c + b * d) / size, (b * c - a * d) / size
    if issubclass(function, Bilinear):
        return function.call(a, c) - function.call(b, d), function.call(a, d) + function.call(b, c)
    if not issubclass(function, Linear) or function.on_pairs:
        raise UnsupportedError(
            f"{call.words()} is complex and not linear", "write it with real(...) and imag(...)", call.span
        )
    real, imaginary = (
        Call(function, side, call.settings, call.shape) for side in zip(*operands, strict=True)
    )
    return real, imaginary
