"""Work out and lay out what `daskslurm doctor` reports about the nodes."""
