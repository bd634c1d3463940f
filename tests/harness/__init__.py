"""The exactness harness: a task is trained in some layout, and compared with plain PyTorch on one batch.

``tasks`` says what is trained, ``layouts`` where, ``runs`` trains it, ``reference`` computes what should come out,
and ``exactness`` compares the two. ``pool`` keeps real ranks alive between tests.
"""
