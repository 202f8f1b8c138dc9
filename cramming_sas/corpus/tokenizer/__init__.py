"""Training, loading and applying a vocabulary."""
