"""The live page and its server, which handles each `WorkerStats` as the JSON that it arrives in."""
