"""The import cache is loaded ahead of all else in a process, so it imports little."""
