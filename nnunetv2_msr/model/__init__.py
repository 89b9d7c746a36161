"""A trained model: its directory, plans, stored settings and checkpoints, and how it is loaded."""
