"""What a member does for its local users."""

Json = dict[str, object]
