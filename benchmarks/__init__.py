"""A regular package, or an installed one of this name would be imported in its place."""
