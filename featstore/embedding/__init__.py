"""Trainable tables, their optimizers and their checkpoints."""
