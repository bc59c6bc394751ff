"""All of scaling's decisions: which jobs to submit, admit, drain and cancel."""
