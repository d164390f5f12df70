"""Seeded random convex models over the function table, with odd shapes.

Each formula is also valid Python, so that `judging` can evaluate it with NumPy and with CVXPY.
"""

from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

# In these, {t} is an affine vector, {p} one that is positive at the anchor, {M} an affine matrix and {S} a
# symmetric one that is definite at the anchor. The other fields are data of matching size.
LOSSES = [
    "0.5*sumsq({t})",
    "sumsq({t})",
    "sum({w}*square({t}))",
    "sum({w}*huber({t}, 0.7))",
    "sum({w}*logistic({y}*{t}))",
    "mean(logistic({t}))",
    "sum(exp({t}) - {w}*{t})",
    "sum(hinge({y}*{t}))",
    "sum(hinge({y}*{t})**2)",
    "sum({w}*pinball({t}, 0.3))",
    "sum(insensitive({t}, 0.2))",
    "sum(squared_insensitive({t}, 0.2))",
    "sum(abs({t})**1.5)",
    "sum(power({t}, 4))",
    "-sum(log_normcdf({t}))",
    "cox({t}, {time}, {event})",
    "logsumexp({t})",
    "sum(logsumexp({M}, axis=1))",
    "quad_form({t}, {Q})",
    "sum({p} - {v}*log({p}))",
    "sum(kl({v}, {p}))",
]
PENALTIES = [
    "l1({t})",
    "l1({w}*{t})",
    "sumsq({t})",
    "l2({t})",
    "linf({t})",
    "sum(pos({t}))",
    "group_l1({t}, {groups})",
    "group_linf({t}, {groups})",
    "group_l1({t}, {overlaps})",
    "slope({t}, {falling})",
    "tv({t})",
    "sum(l2({M}, axis=1))",
]
OTHERS = [
    "sum(relu({t}))",
    "sum(abs({t}))",
    "norm({t}, 3)",
    "norm({t}, 1.5)",
    "max({t})",
    "-min({t})",
    "sum(max({t}, {y}*{t}, 0.1))",
    "sum_largest({t}, 2)",
    "sqrt(quad_form({t}, {Q}))",
    "quad_over_lin({t}, mean({p}))",
    "l2(pos({t}))",
    "l1({t})**2",
    "max(l1({M}, axis=0))",
    "-sum(entropy({p}))",
    "sum(kl({p}, {v}))",
    "sum(kl({p}, {p}[::-1] + 1))",
    "-sum(log({p}))",
    "-sum(log1p({p}))",
    "-sum(sqrt({p}))",
    "sum({p}**-0.5)",
    "-geo_mean({p})",
]
MATRICES = [
    "nuclear({M})",
    "spectral({M})",
    "lambda_max({S})",
    "-lambda_min({S})",
    "trace({S}) - logdet({S})",
    "matrix_frac([1.0, -2.0], {S})",
]
ASYMPTOTIC = (
    "logistic",
    "exp(",
    "log_normcdf",
    "cox",
    "log(",
    "log1p",
    "sqrt(",
    "**-0.5",
    "kl(",
    "quad_over",
    "_frac",
)
CONSTRAINTS = ["signs", "box", "sum", "equal", "below", "order", "ball", "ball", "function"]


@dataclass
class RandomModel:
    """It is feasible at `anchor` unless `is_feasible` is false, and then by construction nowhere."""

    seed: int
    objective: str = ""
    constraints: list = field(default_factory=list)  # (left, relation, right)
    data: dict = field(default_factory=dict)
    anchor: dict = field(default_factory=dict)
    is_feasible: bool = True

    def __str__(self):
        names = ", ".join(f"{name}[{len(at)}]" if at.ndim else name for name, at in self.anchor.items())
        limits = "".join(f"\nsubject to {' '.join(constraint)}" for constraint in self.constraints)
        return f"var {names}\nminimize {self.objective}{limits}"


class Generator:
    """`evaluate(formula, names)` is NumPy's value, which places each constraint around the anchor."""

    def __init__(self, seed, evaluate):
        self.rng, self.model, self.evaluate = np.random.default_rng(seed), RandomModel(seed), evaluate
        self.n = self.pick([1, 2, 3, 4, 6, 8, 12])
        self.model.anchor["x"] = self.rng.standard_normal(self.n) * (self.rng.random(self.n) < 0.8)
        self.is_positive = self.chance(0.3)
        if self.is_positive:
            self.model.anchor["x"] = self.rng.uniform(0.1, 1.5, self.n)

    def build(self):
        terms = [self.term(LOSSES if self.chance(0.8) else PENALTIES + OTHERS, direct=0.1)]
        for table, share, direct in ((PENALTIES, 0.7, 0.85), (LOSSES + PENALTIES + OTHERS, 0.3, 0.5)):
            if self.chance(share):
                terms.append(f"{self.rng.lognormal(-1, 1.5):.3g}*({self.term(table, direct)})")
        if self.chance(0.06):
            terms.append(self.term(MATRICES, direct=0.5))
        if self.chance(0.15):
            terms.append(f"{self.name(0.3 * self.rng.standard_normal(self.n))}@x")
        if self.chance(0.3):
            terms.append("0.05*sumsq(x)")
        if self.chance(0.1):
            terms.append("7")
        self.model.objective = " + ".join(terms)
        for _ in range(self.pick([0, 0, 0, 1, 1, 2, 3])):
            self.constrain(self.pick(CONSTRAINTS))
        if self.chance(0.02):
            row, self.model.is_feasible = self.name(self.rng.standard_normal(self.n)), False
            self.model.constraints += [(f"{row}@x", "<=", "1"), (f"-2*{row}@x", "<=", "-2.01")]
        return self.model

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def name(self, value):
        self.model.data[name := f"d{len(self.model.data)}"] = value
        return name

    def at_anchor(self, formula):
        return self.evaluate(formula, self.model.data | self.model.anchor)

    def matrix(self, m):
        A = self.rng.standard_normal((m, self.n)) / np.sqrt(self.n)
        match self.rng.integers(12):
            case 0:
                A[:, -1] = A[:, 0]
            case 1:
                A[:, 0] = 0
            case 2:
                A[0] = 0
            case 3:
                A = np.outer(A[:, 0], self.rng.standard_normal(self.n))
            case 4:
                A = np.round(2 * A)
            case 5:
                A *= 10 ** self.rng.uniform(-2, 0.5, self.n)
            case 6 | 7:
                A = sp.csr_array(A * (self.rng.random(A.shape) < 0.5))
        return self.name(A)

    def vector(self, is_direct, is_first):
        if is_direct:
            options = ["x"] * 8 + [
                "cumsum(x)",
                "x[::2]",
                f"(x - {self.name(self.rng.standard_normal(self.n))})",
            ]
            return self.pick(options + ["diff(x)", "hstack([x, -x[:1]])"] * (self.n > 1))
        m = self.pick([1, 2, 5, 12, 20, 30])
        if has_intercept := is_first and self.chance(0.25):
            self.model.anchor["c"] = np.array(0.3)
        return f"({self.matrix(m)}@x{' + c' * has_intercept} - {self.name(self.rng.standard_normal(m))})"

    def term(self, table, direct):
        rng, template = self.rng, self.pick(table)
        t = self.vector(self.chance(direct), not self.model.data)
        value = self.at_anchor(t)
        m = len(value)
        root, labels = rng.standard_normal((self.pick([1, m, 2 * m]), m)), rng.integers(3, size=m)
        makers = {
            "w": lambda: rng.uniform(0.2, 2, m) * (rng.random(m) < 0.9),
            "v": lambda: rng.uniform(0.2, 2, m),
            "y": lambda: rng.choice([-1.0, 1.0], m),
            "time": lambda: 1.0 + rng.integers(m, size=m),
            "event": lambda: np.r_[1.0, rng.random(m - 1) < 0.7],
            "Q": lambda: root.T @ root / len(root),
            "falling": lambda: -np.sort(-np.round(rng.uniform(0, 2, m), 1)),
            "groups": lambda: [np.flatnonzero(labels == k).tolist() for k in range(3)],  # some are empty
            "overlaps": lambda: [list(range(k, min(k + 3, m))) for k in range(0, m, 2)],
        }
        fields = {key: self.name(make()) for key, make in makers.items() if f"{{{key}}}" in template}
        if "{p}" in template:
            is_plain = t == "x" and self.is_positive
            fields["p"] = t if is_plain else f"({t} + {self.name(rng.uniform(0.3, 2, m) - value)})"
        if "{S}" in template:
            mixing = self.name(rng.standard_normal((2, m)))
            fields["S"] = f"({mixing}@diag({t} + {self.name(1 - value)})@{mixing}.T + {self.name(np.eye(2))})"
        columns = max(k for k in (1, 2, 3) if m % k == 0)
        return template.format(t=t, M=f"reshape({t}, ({m // columns}, {columns}))", **fields)

    def constrain(self, kind):
        rng, x, add = self.rng, self.model.anchor["x"], self.model.constraints.append
        if kind == "signs":
            add(("x", ">=", "0" if self.is_positive else self.name(np.where(x >= 0, 0, -np.inf))))
        elif kind == "box":
            room = rng.uniform(0, 1, (2, self.n)) * (rng.random(self.n) < 0.9)
            add(("x", ">=", self.name(x - room[0])))
            add(("x", "<=", self.name(x + room[1])))
        elif kind == "sum":
            add(("sum(x)", "==", repr(float(x.sum()))))
        elif kind == "order" and self.n > 1:
            add(("diff(x)", ">=", self.name(np.minimum(np.diff(x), 0))))
        elif kind in ("equal", "below"):
            left = f"{self.matrix(m := self.pick([1, 2, 3] if kind == 'equal' else [1, 3, 15]))}@x"
            room = 0 if kind == "equal" else rng.uniform(0.01, 1, m)
            add((left, "==" if kind == "equal" else "<=", self.name(self.at_anchor(left) + room)))
        else:
            left = self.term(PENALTIES, 0.9) if kind == "ball" else self.term(LOSSES + OTHERS, 0.3)
            add((left, "<=", repr(float(self.at_anchor(left) + rng.uniform(0.05, 1)))))
