"""featstore's leaf kernels: one folder per operation, Triton for GPUs and Numba for the CPU.

Kernels trust their arguments. Callers validate every id first, with `featstore.ids`.
"""
