"""Unpacks many small tensors that crossed the bus in one buffer."""
