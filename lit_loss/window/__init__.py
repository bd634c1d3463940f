"""The window: every microbatch, on every rank, between two optimizer steps.

This is the only package that touches the private API of Lightning's loops. Start reading at ``attach``.
"""
