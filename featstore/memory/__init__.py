"""Host memory: huge pages, pooled buffers and the machine's limits."""
