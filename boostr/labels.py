"""The label convention that data readers, models and ops share."""

IGNORED_LABEL = -100  # excludes a token from the loss, as in transformers
