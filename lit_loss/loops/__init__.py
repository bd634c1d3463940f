"""Running windows inside Lightning's loops. No other package touches the private API of a Trainer.

Start reading at ``wrapped``, which lists every method that is wrapped, and why.
"""
