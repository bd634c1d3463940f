"""From a chat to sequences in which each answer is scored once, in the context that inference would give it."""

from lit_loss.data.chats.encoder import ChatEncoder, ScoredTurns

__all__ = ["ChatEncoder", "ScoredTurns"]
