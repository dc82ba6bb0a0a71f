"""Runs a trained model over a whole graph, one layer at a time."""
