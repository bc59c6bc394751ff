"""Two processes prove to each other that they hold the owner's key."""
