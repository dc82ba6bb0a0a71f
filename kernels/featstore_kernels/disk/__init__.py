"""Reads rows of files to any addresses: merge them into requests, then run those."""
