"""What data readers, models and ops agree on about labels."""

IGNORED_LABEL = -100  # of a token that is not learnt, as in transformers
