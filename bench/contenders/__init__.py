"""The same pipeline in each library. A module runs in its own library's environment.

Each has `measure(workload, scale, fetch, seconds)`, which times its settings on a workload, with
or without fetching features, and returns `timing.time_settings` of them. With `train=True`, a peer
also takes a step of GraphSAGE on each batch, with its own layers.
"""
