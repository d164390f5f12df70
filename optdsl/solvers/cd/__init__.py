"""Coordinate descent on working sets, inside proximal Newton steps.

Each round takes one exact gradient, picks the blocks that are off zero and those that most want to be,
and minimises the quadratic model on them. After Friedman, Hastie and Tibshirani, 2010 (glmnet); Yuan, Ho
and Lin, 2012 (newGLMNET); and Bertrand et al., 2022 (skglm).
"""

from optdsl.solvers.cd.solver import CoordinateDescent

__all__ = ["CoordinateDescent"]
