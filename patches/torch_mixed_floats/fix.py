"""Promotes mixed floats in the operators that are neither layers, products nor indexed writes."""

from __future__ import annotations

import functools
from types import ModuleType

import torch

from dtype_autofix.core.engine import Change
from dtype_autofix.intercept.rules import on_refusal, spellings
from dtype_autofix.numerics import promotion

from . import averages

_OPERATORS = """
    grid_sampler grid_sampler_2d grid_sampler_3d cdist quantile nanquantile histogram histogramdd
    allclose isclose heaviside complex polar meshgrid cartesian_prod stft istft
    cholesky_solve lu_solve triangular_solve ormqr orgqr
    linalg.solve linalg.solve_ex linalg.solve_triangular linalg.lstsq linalg.lu_solve linalg.ldl_solve
    linalg.tensorsolve linalg.householder_product linalg.pinv linalg.matrix_rank
"""


def changes(module: ModuleType) -> list[Change]:
    promote = functools.partial(promotion.plan, "an operand")
    return [*on_refusal(torch, spellings(torch, _OPERATORS), promote, spares_fallbacks=True), *averages.changes()]
