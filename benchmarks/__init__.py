"""Scripts behind docs/results.md. Run each from the root of a checkout, as `python -m benchmarks.GROUP.NAME`."""
