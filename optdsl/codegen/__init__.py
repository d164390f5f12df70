"""Assembles, caches and loads Numba modules. Numba itself is imported only when one is loaded."""

from optdsl.codegen.assembly import Intrinsic, unbound
from optdsl.codegen.kernel import Program, Source, kernel, slot, vector_kernel

prefetch = Intrinsic("prefetch.py")

__all__ = ["Program", "Source", "kernel", "prefetch", "slot", "unbound", "vector_kernel"]
