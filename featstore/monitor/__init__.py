"""Where the memory and the time go, on every rank."""

from featstore.monitor.monitor import MemoryMonitor
from featstore.monitor.records import FeatureUsage, Gauge, GpuStats, Rates, Traffic, WorkerStats

__all__ = ["FeatureUsage", "Gauge", "GpuStats", "MemoryMonitor", "Rates", "Traffic", "WorkerStats"]
