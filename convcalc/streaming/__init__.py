"""How to run a network on an unending input, chunk by chunk."""
