"""Sparse Cholesky factorisation by recursive Schur complements, in plain JAX.

On the host, `tree` turns a pattern into a tree of dense fronts, `batching` groups the
fronts by shape and `plan` lays them out. `sweeps` then does the arithmetic a batch at
a time, and `cholesky` adds the derivative rules and the test for singularity.
"""
