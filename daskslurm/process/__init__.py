"""What the launcher, the head and the agents all need as processes: a clock, signals, threads and children."""
