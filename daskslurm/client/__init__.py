"""What a user's process runs: `Cluster`, `connect` and `ending`."""
