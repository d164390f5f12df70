"""The planner's records, which both drive a solve and make up `explain`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from optdsl.analysis import Composite
from optdsl.analysis.overlap import describe_rows
from optdsl.planning.statistics import describe_data
from optdsl.solvers import Refusal, Request, Solver


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    composite: Composite
    request: Request
    ranked: list[Solver]  # those that take the model, the chosen one first
    refusals: dict[str, Refusal]

    @property
    def solver(self) -> str:
        return self.ranked[0].name if self.ranked else "none"

    @property
    def eligible(self) -> list[str]:
        return [solver.name for solver in self.ranked]

    @property
    def relay(self) -> list[Solver]:
        """Who runs: a forced solver alone, or else each in turn for as long as they stall."""
        able = self.ranked[: 1 if self.request.solver != "auto" else None]
        return [solver for solver in able if solver.request.tol <= able[0].request.tol]

    @property
    def source(self) -> str:
        """The generated code of the chosen solver."""
        programs = self.ranked[0].programs() if self.ranked else []
        return (
            "\n\n".join(program.source for program in programs)
            or f"# {self.solver} needs no generated code.\n"
        )

    def as_dict(self) -> dict[str, Any]:
        form, chosen = self.composite.form, self.ranked[:1]
        for solver in chosen:
            solver.describe()
        roles: dict[str, dict[str, None]] = {}
        for role in sorted(self.composite.roles, key=lambda role: getattr(role.part.origin.span, "start", 0)):
            roles.setdefault(role.part.origin.words(), {})[role.description] = None
        rivals = {solver.name: self._why_not(solver) for solver in self.ranked[1:]}
        return {
            "sense": "maximize" if form.model.maximize else "minimize",
            "convex": bool(form.is_convex),
            "variables": {variable.name: list(variable.shape) for variable in form.model.variables},
            "terms": [{"text": text, "is": "; and ".join(kinds)} for text, kinds in roles.items()],
            "data": describe_data(form),
            "rows": describe_rows(self.composite),
            "solver": self.solver,
            "reason": self._why(),
            "settings": [setting._asdict() for solver in chosen for setting in solver.settings],
            "eligible": self.eligible,
            "others": rivals | {name: f"refused: {refusal}" for name, refusal in self.refusals.items()},
        }

    def _why(self) -> str:
        if self.composite.conflict:
            return "the constraints cannot hold, so nothing needs to run"
        chosen = self.ranked[0]
        if self.request.solver != "auto":
            return f"{chosen.summary}, as asked"
        merit = "the only one that takes the model" if len(self.ranked) == 1 else "the least estimated time"
        if any(solver.seconds < chosen.seconds for solver in self.ranked):
            merit = "it has the options given"
        return f"{chosen.summary}; {merit}, about {chosen.seconds:.1g} s"

    def _why_not(self, solver: Solver) -> str:
        return f"could solve it, in an estimated {solver.seconds / self.ranked[0].seconds:.3g} times as long"

    def __str__(self) -> str:
        facts = self.as_dict()
        variables = ", ".join(
            name + (str(shape) if shape else "") for name, shape in facts["variables"].items()
        )
        kind = "convex" if facts["convex"] else "not proved convex"
        settings = [
            (f"{s['name']} = {'auto' if s['value'] is None else s['value']}", s["reason"])
            for s in facts["settings"]
        ]
        sections = {
            f"Model: {facts['sense']} over {variables}; {kind}": [
                (term["text"], term["is"]) for term in facts["terms"]
            ],
            "Data": list(facts["data"].items()),
            "Sums over rows": list(facts["rows"].items()),
            f"Solver: {self.solver} ({facts['reason']})": settings,
            "Other solvers": list(facts["others"].items()),
        }
        shown = (_section(title, rows) for title, rows in sections.items() if rows or ":" in title)
        return "\n\n".join(shown)

    __repr__ = __str__


def _section(title: str, rows: list[tuple[str, str]], most: int = 30) -> str:
    width = max((len(left) for left, _ in rows[:most] if len(left) <= 40), default=0)
    lines = [
        f"  {left:<{width}}  {right}" if len(left) <= width else f"  {left}\n  {'':<{width}}  {right}"
        for left, right in rows[:most]
    ]
    return "\n".join([title, *lines, *[f"  ... and {len(rows) - most:,} more"] * (len(rows) > most)])
