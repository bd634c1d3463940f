"""The window: every microbatch, on every rank, between two optimizer steps.

Start reading at ``life``. Nothing here knows of Lightning, or of any particular objective.
"""
