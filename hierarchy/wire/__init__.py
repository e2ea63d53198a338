"""The messages that members exchange, and how the messages are encoded and encrypted."""
