"""Where hosts and data are: locations, distances, blocks, and readers of topology files."""
