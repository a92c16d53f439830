"""Which input indices an output index reads. Knows nothing of layers."""
