"""Text as users write it: files, rows and sizes, and the errors that name what is wrong in them."""
