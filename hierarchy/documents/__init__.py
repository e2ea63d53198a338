"""The documents that the operator signs (policy, mode and keys), and how members get them."""
