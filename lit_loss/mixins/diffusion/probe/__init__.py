"""Finding out what a denoiser sees, by changing some tokens of a batch and watching the outputs for others.

``rows.py`` shows the network such a batch, ``trials.py`` chooses the tokens, ``verdicts.py`` says what the differences
mean, and ``mixin.py`` decides when all that happens.
"""
