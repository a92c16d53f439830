"""What the commands print: tables, JSON, CSV, Markdown, annotations and pictures."""
