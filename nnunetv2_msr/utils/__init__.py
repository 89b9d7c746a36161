"""Files, tables and validated settings."""
