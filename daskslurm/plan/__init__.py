"""Decide what each node runs, from its facts and the settings. Nothing here has side effects."""
