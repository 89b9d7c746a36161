"""Converting published weights, and starting one model from another."""
