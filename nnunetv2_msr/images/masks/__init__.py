"""Finding, pairing and decoding users' masks, for `import`, `evaluate` and `benchmark`."""
