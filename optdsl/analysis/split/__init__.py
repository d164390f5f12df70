"""A lifted model as numbers: the form that admm and the interior point method share."""

from optdsl.analysis.split.builder import build_split
from optdsl.analysis.split.form import ConeRows, EpigraphRows, LimitRows, Split, TermRows

__all__ = ["ConeRows", "EpigraphRows", "LimitRows", "Split", "TermRows", "build_split"]
