"""Linear algebra on any structure."""
