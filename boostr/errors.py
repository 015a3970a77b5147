"""Errors whose message is meant for the user as it stands."""


class CheckpointError(Exception):
    """A checkpoint cannot be found, read or written. The message names the cause and the cure."""


class DataError(Exception):
    """A file of prompts or examples cannot be read. The message names the file and the line."""
