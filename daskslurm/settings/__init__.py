"""Options are declared once in `options`, parsed by `kinds` and gathered by `sources`."""
