"""The CPU and GPU tiers: slots, placement, budgets and the prefetcher."""
