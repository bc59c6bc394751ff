"""Options: declared once in `options`, parsed by `kinds`, gathered by `sources`."""
