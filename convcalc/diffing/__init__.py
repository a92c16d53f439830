"""`diff`: the layers and the figures in which two networks differ."""
