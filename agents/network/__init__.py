"""An agent's sockets: encrypted UDP and TCP for other members, and a Unix socket for users."""
