"""Users' rows and conversations: reading them, normalising them, and turning them into tokens."""
