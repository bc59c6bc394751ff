"""The first node decides: who is in the cluster, when it is ready, and how it ends."""
