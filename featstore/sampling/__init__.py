"""Graphs, item sets, samplers and the minibatch. Nothing here knows about storage."""
