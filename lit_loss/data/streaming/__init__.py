"""Training on records as they are read, with no cache.

An update has one row or pack from each of a fixed number of *lanes*, and the ranks share the lanes out. Which lane a
record goes to is decided without tokenizing it. So every rank reads all records, but tokenizes only those of its own
lanes, and no update depends on the number of ranks.

Records pass through these files in turn: ``mix`` interleaves the sources, ``blocks`` shuffles a stretch at a time,
``dealer`` hands it out, ``rows`` tokenizes, ``lanes`` packs, ``epoch`` forms microbatches, and ``loader`` serves
them. ``position`` says what is left of an epoch, and ``survey`` checks the sources before it starts.
"""

from lit_loss.data.streaming.loader import StreamLoader
from lit_loss.data.streaming.mix import StreamSource

__all__ = ["StreamLoader", "StreamSource"]
