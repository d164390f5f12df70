"""Writes functions.md from the atoms' own docstrings. Run it after adding or changing a function."""

import inspect
from pathlib import Path

import optdsl as od
from optdsl.atoms import Atom
from optdsl.expressions import FUNCTIONS, Linear

PAGE = Path(__file__).with_name("functions.md")
HEAD = """# Functions

Each is the formula shown, with no hidden scaling, and has the same name in Python (`od.huber`). Arguments
with a name are constant. A matrix counts as its entries unless the function is of matrices, and a complex
entry counts by its modulus. `load` is described under [files](files.md).

This page is made from the atoms by `python docs/write_functions.py`.
"""


def entry(name, build):
    """(section, call, description)"""
    kind = getattr(build, "__self__", None)
    if kind is None:
        parameters = inspect.signature(build).parameters.values()
        shown = (
            f"{p.name}, ..."
            if p.kind is p.VAR_POSITIONAL
            else p.name
            if p.default is p.empty
            else f"{p.name}={p.default}"
            for p in parameters
        )
        call, home = f"{name}({', '.join(shown)})", inspect.getmodule(build)
        kinds = [item for item in vars(home).values() if getattr(item, "__module__", "") == home.__name__]
        kind = next((item for item in kinds if isinstance(item, type) and "name" in vars(item)), Atom)
        text = build.__doc__
    else:
        call, text = kind.usage(), kind.__doc__
    sections = {Atom: "Nonlinear functions", Linear: "Linear maps", object: "On data only"}
    section = next(title for base, title in sections.items() if issubclass(kind, base))
    return section, call, " ".join(text.split()).replace("|", "\\|")


def page():
    built_in = {name: build for name, build in FUNCTIONS.items() if name.isidentifier()}
    entries = [
        entry(name, build)
        for name, build in sorted(built_in.items())
        if getattr(build, "__self__", build).__module__.startswith(f"{od.__name__}.")
    ]
    parts = [HEAD]
    for section in ("Nonlinear functions", "Linear maps", "On data only"):
        rows = "".join(f"| `{call}` | {text} |\n" for kind, call, text in entries if kind == section)
        parts.append(f"## {section}\n\n| Function | Meaning |\n|---|---|\n{rows}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
