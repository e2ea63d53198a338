"""Says which of the tasks that have inputs run where."""
