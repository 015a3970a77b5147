import copy

import pytest

import chat_formats
import tiny
from serving import serving


@pytest.fixture(scope="package")
def _talker():
    with serving(tiny.talker(max_position_embeddings=2048)) as served:
        yield served


@pytest.fixture(scope="package")
def _qwen():
    with serving(copy.deepcopy(chat_formats.QWEN.model())) as served:
        yield served


@pytest.fixture
def served(_talker):
    """A random model with a plain template."""
    _talker.added_options = dict
    return _talker


@pytest.fixture
def qwen(_qwen):
    """A random model with Qwen's template, which reasons and calls tools."""
    _qwen.added_options = dict
    return _qwen
