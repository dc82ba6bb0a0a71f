"""A stand-in for CUDA, on which the product's real GPU code runs with a CPU build of torch.

Nothing in featstore is replaced: `CudaDevice`, torch's Python layer and Triton's JIT run as they do
on a card. Only what lies beneath them is simulated. In a test, use the fixture `cuda`. Elsewhere,
set `TRITON_INTERPRET=1` before Triton is imported, and:

    with simulated_cuda(seed=0, count_calls=True) as cuda:
        feature = featstore.Feature(table, device="cuda")
        feature.read(ids)            # The first read builds the tiers.
        cuda.reset_counts()
        rows = feature.read(ids)     # rows.is_cuda, and rows.cpu() waits for the stream.
        cuda.counts                  # {"kernels": 1, "uploads": 1, "uploaded bytes": 80, ...}
        cuda.log                     # Each of those, with its name, thread and stream.
        cuda.python_calls            # As cProfile counts them, on all threads, without our own.

The keys of `counts` are "kernels" (Triton's), "torch ops" (each at least one launch), "uploads",
"downloads", "uploaded bytes", "downloaded bytes", "waits" (of the host), "stream waits" (of one
stream for another), "pageable copies" (which may block) and "compilations". Threads must start
inside the block.

A kernel is still the interpreter's object, but inside the block `kernel[grid](...)` goes through
`CachedLauncher`, a real `JITFunction` and a real `CompiledKernel`, as it does on a card.

| Module | Simulates |
|---|---|
| `card` | Streams, events and memory. Queued work runs late, in an order that `seed` picks |
| `runtime` | `torch.cuda`, and the calls of CUDA's runtime and driver that torch does not wrap |
| `tensors` | Tensors on the card, their copies, and torch's operations on them |
| `kernels` | Triton's driver. The interpreter runs the programs, and each access is checked |
| `calls` | The count of Python calls |

None of this says how fast a card is, and machine code is `tests/support/triton_compile.py`'s job.
"""

import contextlib

from tests.support.cuda import calls, card, kernels, runtime, tensors


@contextlib.contextmanager
def simulated_cuda(seed=0, count_calls=False, **options):
    """Within this, torch has a CUDA card. Yields the `Card`, to which `options` go."""
    simulated = card.Card(seed, **options)
    with (
        card.inserted(simulated),
        runtime.installed(simulated),
        kernels.installed(),
        tensors.installed(),
        calls.counted(simulated) if count_calls else kernels.cpu_kernels_checked(),
    ):
        yield simulated
        simulated.finish()
