"""What schedulers say to each other, and what local users ask of them."""
