"""Compares models by cross-validation. `runner.run_benchmark` is the entry point."""
