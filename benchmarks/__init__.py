"""Side-by-side measurements against other libraries. Run `python -m benchmarks`."""
