"""Work near its data, each method beside its baseline."""
