"""Which nodes hold which bytes of a file. Tashi calls this the Data Location Service."""
