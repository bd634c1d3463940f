"""Attention that stays inside each document of a row, at a cost that is linear in the number of documents."""
