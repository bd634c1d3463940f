"""Holds today's code to what each release did.

Each folder beside this file is one release, written by ``scripts/record_release.py``. ``interface``, ``batches`` and
``runs`` observe lit_loss through its public behaviour alone, so the same code looks at a release and at today's tree.
``record`` says what to observe. The tests take their cases from each folder, so a case that is added for a later
release is not asked of an earlier one.
"""
