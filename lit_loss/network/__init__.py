"""A typed view of the user's module: how to call it, and what it gives back."""
