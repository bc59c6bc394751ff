"""One node: its facts, its children and its clean-up."""
