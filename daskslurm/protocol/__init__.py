"""The messages between our processes, and the links that carry them."""
