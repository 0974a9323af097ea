"""hvdrun's side of a running job: it watches the ranks, shows their output and ends them together."""
