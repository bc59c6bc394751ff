"""This machine: its CPUs, memory, GPUs, networks, disks, software and counters."""
