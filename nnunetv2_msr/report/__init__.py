"""The report of `compare` and `benchmark`: tables, figures and a methods paragraph."""
