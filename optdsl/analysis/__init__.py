"""Builds a model's normal form and finds its structure."""

from optdsl.analysis.composite import Composite
from optdsl.analysis.face import Face
from optdsl.analysis.normal_form import NormalForm
from optdsl.analysis.separable import Separable
from optdsl.analysis.smooth import Curvatures, Point, Smooth

__all__ = ["Composite", "Curvatures", "Face", "NormalForm", "Point", "Separable", "Smooth"]
