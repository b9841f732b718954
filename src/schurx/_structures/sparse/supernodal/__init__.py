"""Sparse Cholesky factorisation by recursive Schur complements, in plain JAX.

On the host, `tree` turns a pattern into a tree of dense fronts, `panels` cuts those
into square tiles and `plan` lists the work. `sweeps` does the arithmetic in the loops
of `chunks`, and `cholesky` adds the derivative rules and the test for singularity.
"""
