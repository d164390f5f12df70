"""One home a function: its value, derivatives, prox, conjugate, traits, spellings and manual entry.

Every module here is imported, so a new function is a new file and nothing else.
"""

import importlib
import pkgutil

from optdsl.atoms.base import Atom, Coupled, Elementwise, Opposite, Proximal, Reduction
from optdsl.atoms.groups import Groups, Norm

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["Atom", "Coupled", "Elementwise", "Groups", "Norm", "Opposite", "Proximal", "Reduction"]
