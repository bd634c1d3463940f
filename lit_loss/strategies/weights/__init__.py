"""Weights that stay in their files until they are needed, so that a rank can take its shards one tensor at a time."""
