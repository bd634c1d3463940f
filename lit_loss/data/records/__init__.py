"""What a record says, whichever of the usual formats it is written in. Nothing here knows a tokenizer."""

from lit_loss.data.records.bodies import Completion, Text
from lit_loss.data.records.kinds import Record, RecordReader
from lit_loss.data.records.messages import Chat, Message
from lit_loss.data.records.pairs import SIDES, Pair
from lit_loss.data.records.tokens import Tokens

__all__ = ["SIDES", "Chat", "Completion", "Message", "Pair", "Record", "RecordReader", "Text", "Tokens"]
