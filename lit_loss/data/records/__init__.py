"""What a record says, whichever of the usual formats it is written in. Nothing here knows a tokenizer."""

from lit_loss.data.records.kinds import Completion, Record, RecordReader, Text
from lit_loss.data.records.messages import Chat, Message
from lit_loss.data.records.tokens import Tokens

__all__ = ["Chat", "Completion", "Message", "Record", "RecordReader", "Text", "Tokens"]
