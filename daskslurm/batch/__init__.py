"""Batch jobs: the script that runs `up`, and the further jobs that a cluster submits."""
