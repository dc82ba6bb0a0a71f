"""What the rest runs on: devices, host memory, threads and forks."""
