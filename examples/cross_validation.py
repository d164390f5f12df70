"""Chooses a sparse classifier's penalty by cross-validation, and scores it on rows that it never saw."""

import numpy as np
import polars as pl
from sklearn.datasets import load_breast_cancer

import optdsl as od

MODEL = """
data T
data X[m, n] = standardize(drop(T, "diagnosis"))
param tau = 1
var w[n], c
minimize mean(logistic(-signs(T.diagnosis)*(X@w + c))) + tau*l1(w)
"""

cancer = load_breast_cancer()
table = pl.DataFrame(cancer.data, schema=cancer.feature_names.tolist(), orient="row")
table = table.with_columns(diagnosis=pl.Series(cancer.target_names[cancer.target]))
training, unseen = table[::2], table[1::2]

study = od.parse(MODEL, T=training).cross_validate("tau", count=30)
print(study, study.result, sep="\n\n")
is_malignant = study.result.predict(T=unseen.drop("diagnosis")) > 0
is_right = is_malignant == (unseen["diagnosis"] == "malignant").to_numpy()
print(f"\nright on {np.mean(is_right):.1%} of unseen rows")
