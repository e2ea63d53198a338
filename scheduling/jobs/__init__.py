"""Jobs: their replicated records and journals, and the master that runs their tasks."""
