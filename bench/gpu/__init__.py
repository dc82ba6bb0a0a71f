"""`python -m bench.gpu`: the tests that need a card, then the GPU timings."""
