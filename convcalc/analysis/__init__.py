"""From a graph to shapes, fields, traces, warnings and solutions. Never imports torch."""
