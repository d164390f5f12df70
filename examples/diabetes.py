"""Solves diabetes.opt on the data of Efron, Hastie, Johnstone and Tibshirani, as scikit-learn ships it."""

from pathlib import Path

import polars as pl
from sklearn.datasets import load_diabetes

import optdsl as od

patients = load_diabetes(scaled=False)
X = pl.DataFrame(patients.data, schema=patients.feature_names, orient="row")

problem = od.load(Path(__file__).with_suffix(".opt"), X=X, y=patients.target)
print(problem.solve())
