"""One running agent: how it is put together, and the loop that drives its member."""
