"""Data-aware placement: chooses nodes for tasks that have inputs, so that they run near them."""
