"""Inspect this machine's CPUs, memory, GPUs, networks, disks, software and counters."""
