"""Reports as tables, JSON, CSV, Markdown, annotations, pictures and code."""
