"""Ways to state a random model differently. Each gives a Problem, and a map from its Result to the point."""

import re
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from judging import evaluate

import optdsl as od


def as_it_is(result):
    return dict(result.variables)


def parsed(model):
    return od.parse(str(model), **model.data)


def objective_units(model, rng):
    return parsed(replace(model, objective=f"{10 ** rng.uniform(-8, 8):.3g}*({model.objective})")), as_it_is


def added_constant(model, rng):
    return parsed(replace(model, objective=f"{model.objective} + {rng.choice([-1e6, 1e6])}")), as_it_is


def maximised(model, rng):
    text = str(replace(model, objective=f"-({model.objective})")).replace("minimize", "maximize")
    return od.parse(text, **model.data), as_it_is


def constraint_units(model, rng):
    sizes = (f"{size:.3g}" for size in 10 ** rng.uniform(-8, 8, len(model.constraints)))
    scaled = [
        (f"{s}*({a})", sign, f"{s}*{b}") for s, (a, sign, b) in zip(sizes, model.constraints, strict=True)
    ]
    return parsed(replace(model, constraints=scaled)), as_it_is


def column_units(model, rng):
    units = 10 ** rng.uniform(-8, 8, len(model.anchor["x"]))
    text = str(model).replace("var x[", "let x = units*z\nvar z[")
    problem = od.parse(text, units=units, **model.data)
    return problem, lambda result: {name: np.asarray(result[name]) for name in model.anchor}


def reordered(model, rng):
    objective = " + ".join(reversed(_summands(model.objective)))
    return parsed(replace(model, objective=objective, constraints=model.constraints[::-1])), as_it_is


def _summands(formula):
    parts = []
    for piece in formula.split(" + "):
        is_open = parts and parts[-1].count("(") > parts[-1].count(")")
        parts.append(f"{parts.pop()} + {piece}" if is_open else piece)
    return parts


def other_storage(model, rng):
    def strided(A):
        return np.repeat(A, 2, axis=-1)[..., ::2]

    def stored(value):
        if isinstance(value, list):
            return value
        dense = value.toarray() if sp.issparse(value) else value
        kinds = [np.asfortranarray, strided, np.ndarray.tolist, lambda A: np.broadcast_to(A, A.shape)]
        kinds += [lambda A: A.astype(">f8"), lambda A: A.astype(np.longdouble)]
        kinds += [sp.csc_array, sp.csr_matrix, sp.coo_array] * 2 * (dense.ndim == 2)
        kinds += (
            [lambda A: A.astype(np.int8), np.float32]
            * 3
            * np.array_equal(dense, np.round(dense).clip(-99, 99))
        )
        return kinds[rng.integers(len(kinds))](dense) if dense.ndim else dense

    return parsed(replace(model, data={name: stored(value) for name, value in model.data.items()})), as_it_is


def in_python(model, rng):
    unknowns = {name: od.Variable(at.shape, name=name) for name, at in model.anchor.items()}
    library = {name: getattr(od, name) for name in re.findall(r"(\w+)\(", str(model))}
    library["multiply"] = lambda left, right: left * right
    objective, *constraints = (
        evaluate(formula, model.data | unknowns, library)
        for formula in (model.objective, *map(" ".join, model.constraints))
    )
    return od.minimize(objective, constraints), as_it_is


DISGUISES = [
    objective_units,
    added_constant,
    maximised,
    constraint_units,
    column_units,
    reordered,
    other_storage,
    in_python,
]
