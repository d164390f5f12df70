"""Model text to the expression graph, by the constructors that the Python API uses, and back."""

from optdsl.language.building import build_model

__all__ = ["build_model"]
