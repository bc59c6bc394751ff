"""Pure decisions: from node facts and settings to what each node runs."""
