"""Finds the slots of cached rows. The host has the indexes, and a GPU finds its own hot rows."""
