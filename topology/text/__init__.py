"""Text as users write it, in any format, and the errors that name what is wrong in it."""
