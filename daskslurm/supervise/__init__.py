"""The launcher, the agents and the head: starting, watching and stopping a cluster."""
