"""What a benchmark adds to the report: costs, folds, the set-up and learning curves."""
