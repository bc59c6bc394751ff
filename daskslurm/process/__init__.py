"""The launcher, the head and the agents share this code for clocks, signals, threads and child processes."""
