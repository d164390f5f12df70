"""A duality gap for semidefinite constraints, where the rest of the model can balance any of their duals."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optdsl.analysis import Composite, Point
from optdsl.analysis.normal_form import Condition
from optdsl.arrays import Array
from optdsl.atoms.matrices import NegativeSemidefinite
from optdsl.certificates.gap import GapCertifier
from optdsl.certificates.support import Support
from optdsl.certificates.verdict import DUALITY_GAP, Verdict
from optdsl.status import Status


def proved_by_gap(composite: Composite, x: Array, verdict: Verdict, tol: float) -> Verdict:
    """The verdict of residuals on x, with a duality gap as its certificate if its duals give a small one."""
    cones = [part for part in composite.loose if isinstance(part, Condition) and part.relation == "<<"]
    if (
        verdict.status is not Status.OPTIMAL
        or composite.budgets
        or not 0 < len(cones) == len(composite.loose)
    ):
        return verdict
    certifier = GapCertifier(composite, tol)
    if certifier.dual.is_rigid.any():
        return verdict
    duals, push, offset = verdict.duals(), np.zeros(len(x)), 0.0
    for cone in cones:
        affine, dual = composite.form.affine(cone.expression), duals[cone.origin].reshape(cone.origin.shape)
        dual = -NegativeSemidefinite().prox(-dual, 1.0).ravel()
        push += affine.operator(composite.layout).adjoint(dual)
        offset -= float(np.sum(dual * affine.offset))
    support = Support(push, offset, 0.0, np.ones(len(x), dtype=bool), verdict.residual)
    proof = certifier.check(Point(composite.smooth, composite.penalty.clip(x)), support=support)
    if proof.status is Status.OPTIMAL and proof.certificate == DUALITY_GAP:
        return replace(verdict, gap=max(verdict.gap, proof.gap), certificate=DUALITY_GAP)
    return verdict
