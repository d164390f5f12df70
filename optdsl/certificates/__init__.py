"""Duality gaps, residuals and rays on the user's model: the only source of `optimal`."""

from optdsl.certificates.gap import GapCertifier
from optdsl.certificates.verdict import Verdict, infeasible

__all__ = ["GapCertifier", "Verdict", "infeasible"]
