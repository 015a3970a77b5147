"""Errors whose messages are written for the user, and are shown without a traceback."""


class CheckpointError(Exception):
    """A checkpoint cannot be found, read or written. The message says why, and what to do."""


class DataError(Exception):
    """A file of prompts or examples cannot be read. The message names the file and the line."""


class RankError(RuntimeError):
    """Another process of a distributed run has died or failed, or the ranks are out of step."""
