"""The owner's key, and the exchange by which two ends prove that they hold it."""
