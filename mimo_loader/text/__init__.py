"""Conversation -> sequences of tokens: the chat template, the loss masks and the special tokens."""
