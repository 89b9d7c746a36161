"""One `Scan` subclass for each file format. `registry` selects it from the content of a file."""
