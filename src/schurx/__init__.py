"""Gaussian conditioning on structured lineax operators."""

from ._core import rules
from ._core.diagonal import Diagonal
from ._core.factor import Factor, Need
from ._core.flat import flat
from ._core.low_rank import LowRankUpdate
from ._core.operator import Operator
from ._core.refusal import require
from ._core.rows import Rows
from ._gaussian.conditioning import conditional, conditional_variance, marginal
from ._gaussian.densities import (
    dist_kl_divergence,
    entropy,
    leave_one_out,
    log_prob,
    sample,
    variance,
)
from ._gaussian.evidence import Evidence, Update
from ._gaussian.laplace import laplace
from ._gaussian.prediction import predict
from ._gaussian.roots import root
from ._gaussian.schur import schur_complement
from ._gaussian.transform import add_noise, cov_transform, to_expectation, to_natural
from ._gaussian.update import impute, log_evidence, observe
from ._linalg.functions import (
    diag,
    entries,
    explain,
    factorize,
    inv,
    logdet,
    solve,
    trace,
)
from ._linalg.solver import StructuredSolver
from ._structures.block_diag import BlockDiag
from ._structures.block_tridiag import BlockTriDiag
from ._structures.iterative import Iterative
from ._structures.kernel import KernelOperator
from ._structures.kronecker import Kronecker, KroneckerSum
from ._structures.sparse import Sparse, graph_precision, intrinsic
from ._structures.state_space import StateSpace, kalman_filter
from ._structures.toeplitz import Toeplitz

__all__ = [
    "BlockDiag",
    "BlockTriDiag",
    "Diagonal",
    "Evidence",
    "Factor",
    "Iterative",
    "KernelOperator",
    "Kronecker",
    "KroneckerSum",
    "LowRankUpdate",
    "Need",
    "Operator",
    "Rows",
    "Sparse",
    "StateSpace",
    "StructuredSolver",
    "Toeplitz",
    "Update",
    "add_noise",
    "conditional",
    "conditional_variance",
    "cov_transform",
    "diag",
    "dist_kl_divergence",
    "entries",
    "entropy",
    "explain",
    "factorize",
    "flat",
    "graph_precision",
    "impute",
    "intrinsic",
    "inv",
    "kalman_filter",
    "laplace",
    "leave_one_out",
    "log_evidence",
    "log_prob",
    "logdet",
    "marginal",
    "observe",
    "predict",
    "require",
    "root",
    "rules",
    "sample",
    "schur_complement",
    "solve",
    "to_expectation",
    "to_natural",
    "trace",
    "variance",
]
