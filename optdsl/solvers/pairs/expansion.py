"""A loss of K@t + b plus w * tᵀKt. Its dual is a quadratic form of K over a box, and t = −α / (2w)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from optdsl.analysis import Composite
from optdsl.analysis.row_dual import BEND, CENTRE, HIGH, KINK, LOW, has_simple_conjugate, write_conjugate
from optdsl.analysis.smooth import Loss
from optdsl.arrays import Array, norm, spread
from optdsl.certificates.row_gap import RowGaps
from optdsl.operators import Selection
from optdsl.operators.combinations import Product
from optdsl.solvers.base import Refusal, Request, Step
from optdsl.solvers.pairs.base import ByPairs, matrix_of
from optdsl.solvers.pairs.descent import Coordinates, Descent


class KernelExpansion(ByPairs):
    summary = "coordinate descent on pairs of the dual's multipliers"

    def __init__(self, composite: Composite, request: Request) -> None:
        super().__init__(composite, request)
        total, forms = composite.form.objective, [loss for loss in composite.smooth.losses if loss.is_coupled]
        if (
            len(forms) != 1
            or len(total.terms) != 2
            or total.formulas
            or total.linear
            or composite.form.conditions
        ):
            raise Refusal("the model is not just a quadratic form and a loss of its matrix's product")
        self.take_matrix(matrix := matrix_of(forms[0]))
        form, term = sorted(total.terms, key=lambda term: term.atom is not forms[0].atom)
        if not has_simple_conjugate(term.atom) or not np.isfinite(
            np.sum(term.weights) + np.sum(term.argument.offset)
        ):
            raise Refusal("is not a piecewise linear or quadratic loss of rows", term.origin)
        if not form.is_convex or (term.atom.quadratic and matrix.explicit):
            raise Refusal("gains nothing from the dual", form.origin)

        (variable, reader), *others = form.argument.blocks.items()
        if (
            others
            or not reader.is_identity()
            or np.any(form.argument.offset)
            or not np.all(form.argument.scale)
        ):
            raise Refusal("is not a quadratic form of plain entries", form.origin)
        blocks, size = dict(term.argument.blocks), matrix.shape[0]
        product: Any = blocks.pop(variable, reader)
        factors: Array = 1.0
        if (
            isinstance(product, Product)
            and isinstance(product.inner, Selection)
            and product.inner.index is None
        ):
            product, factors = product.outer, product.inner.scale
        if product.key != matrix.key or np.any(factors != form.argument.scale) or not self._is_symmetric():
            raise Refusal("does not hold the product of the quadratic form's matrix and vector", term.origin)
        if composite.layout.size - size != len(blocks) or len(blocks) > 1:
            raise Refusal("has more than an intercept beside the matrix's product", term.origin)
        self.columns = np.hstack(
            [np.empty((size, 0)), *(block.matrix().to_dense() for block in blocks.values())]
        )
        if not self.columns.all():
            raise Refusal("has an intercept on only some rows", term.origin)
        self.place, self.factors, self.weight = composite.layout.slices[variable], factors, forms[0].weights
        self.loss = Loss(
            term.atom, slice(None), term.weights, term.argument.scale, term.argument.offset, term.origin
        )

    def _is_symmetric(self) -> bool:
        if self.matrix.definiteness:
            return True
        image = self.matrix.apply(probe := np.random.default_rng(0).standard_normal(self.matrix.shape[0]))
        return norm(image - self.matrix.adjoint(probe)) <= 1e-13 * norm(image)

    def _coordinates(self, rates: Array) -> Coordinates:
        """z = rates * alpha, so that an intercept asks for a sum of zero."""
        size, loss = len(rates), self.loss
        table = np.zeros((size + 1, BEND + 1))
        write_conjugate(table[:-1], loss.atom, loss.weights, loss.scale, loss.offset)
        if not self.columns.size:
            table[-1, [LOW, HIGH]] = -math.inf, math.inf
        scale, rates = np.append(1 / rates / math.sqrt(2 * self.weight), 0), np.append(rates, 1)
        ends = rates * table[:, LOW], rates * table[:, HIGH]
        costs = table[:, CENTRE] / rates, table[:, BEND] / rates**2, table[:, KINK] / np.abs(rates)
        rows = np.arange(size + 1) % size
        return Coordinates(np.zeros(size + 1), rows, scale, *costs, np.minimum(*ends), np.maximum(*ends))

    def steps(self, x: Array) -> Iterator[Step]:
        constant, tol, lines = self.composite.constant, self.request.tol, self.lines()
        gaps = RowGaps([self.loss], self.columns, 0.0, constant, tol)
        rates = self.columns[:, 0] if self.columns.size else spread(1.0, len(self.columns))
        c = self._coordinates(rates)
        while True:
            alpha = c.z[:-1] / rates
            product = yield from self.product(lines, t := -alpha / (2 * self.weight) + 0.0)
            descent = Descent(c, lines, -math.sqrt(2 * self.weight) * product)
            x = np.full(len(x), -descent.price)
            x[self.place], form = t / self.factors, self.weight * float(t @ product)

            def form_gap(balanced: Array, alpha: Array = alpha) -> float:
                move = balanced - alpha  # only rounding, so the product is seldom needed
                return float(move @ self.matrix.apply(move)) / (4 * self.weight) if move.any() else 0.0

            yield Step(self.rounds, x, gaps.judge(product - descent.price * rates, alpha, form, form_gap))
            if self.gives_up:
                return
            dual = form + c.z @ (c.linear + c.ridge * c.z / 2) + c.kink @ np.abs(c.z)
            lines = yield from self.descend(descent, constant + dual)
