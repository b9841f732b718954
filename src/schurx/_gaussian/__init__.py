"""Gaussian operations. Importing them registers the updates for unstructured priors."""

from . import dense_update, tall_update

__all__ = ["dense_update", "tall_update"]
