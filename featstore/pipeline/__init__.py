"""Stages, the pipes that chain them, and the loader that overlaps them with training."""
