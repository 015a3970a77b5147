"""Runs each fuzz target on a few inputs, so that it still works when it is wanted."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz import file_targets, native_targets

_INPUTS = st.binary(min_size=40, max_size=40)


@pytest.mark.parametrize("target", file_targets.TARGETS)
@settings(max_examples=5)
@given(data=_INPUTS)
def test_a_spoilt_file_is_refused_by_name_or_works(target, data):
    target(data)


@pytest.mark.parametrize("target", native_targets.TARGETS)
@settings(max_examples=100)
@given(data=_INPUTS)
def test_a_spoilt_call_is_refused_or_runs(target, data):
    target(data)
