"""What a member does for its local users."""
