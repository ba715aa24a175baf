"""The markers of Harmony, and the runs of tokens that lead from one message to the next."""

from strata._text import Tokenizer


class Harmony:
    """A message is `<|start|>assistant<|channel|>NAME<|message|>TEXT<|end|>`, or ends the reply.

    The prompt ends just before the first message's `<|channel|>`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.start = tokenizer.markers["<|start|>"]
        self.channel = tokenizer.markers["<|channel|>"]
        self.message = tokenizer.markers["<|message|>"]
        self.end = tokenizer.markers["<|end|>"]
        encode = tokenizer.encode_continuation
        self.analysis = (*encode("analysis"), self.message)
        self.final = (*encode("final"), self.message)
        self.commentary = tuple(encode("commentary"))
        self.next_message = (self.start, *encode("assistant"), self.channel)  # up to its channel's name
