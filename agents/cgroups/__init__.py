"""No docstring yet."""
