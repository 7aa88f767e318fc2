"""A failure says which node or machine its attempt ran on."""

import json

import pytest

from holdoff import Failure
from holdoff.core.failure import brief, for_storage, from_dict, to_dict


def test_the_place_is_shown_with_or_without_the_message():
    failure = Failure("pod:OOMKilled", "full", where="train-1", place="node-b", cause=Failure("exit:137"))
    assert str(failure) == "pod:OOMKilled in train-1 on node-b (full), caused by exit:137"
    assert brief(failure) == "pod:OOMKilled in train-1 on node-b, caused by exit:137"


@pytest.mark.parametrize("cause", [None, Failure("exit:1", "y" * 5000)])
def test_a_long_message_is_cut_for_storage_and_the_place_is_not(cause):
    place = "n" * 253
    data = to_dict(for_storage(Failure("exit:1", "x" * 5000, place=place, cause=cause), 500))
    assert from_dict(data).place == place
    assert len(json.dumps(data)) <= 500


def test_a_place_must_be_text():
    with pytest.raises(ValueError, match="place must be text"):
        Failure("exit:1", place=None)
