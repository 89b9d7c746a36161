"""Models that were trained by hand. A benchmark only reads them, and works on a copy in a directory of its own."""
