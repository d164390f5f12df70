"""Model text to the expression graph, by the constructors that the Python API uses, and back."""

from optdsl.language.building import build_model, load_model, read_model
from optdsl.language.outline import Input, constant, declared_sizes, inputs
from optdsl.language.writing import model_bindings, model_text

__all__ = [
    "Input",
    "build_model",
    "constant",
    "declared_sizes",
    "inputs",
    "load_model",
    "model_bindings",
    "model_text",
    "read_model",
]
