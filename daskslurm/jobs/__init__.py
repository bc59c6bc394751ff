"""What runs on a login node: submitting, finding, waiting for and controlling clusters."""
