"""No kernel's hash, seeded input of given lengths or result bit has changed since the first release."""

import json
from pathlib import Path

import pytest
from op_digests import digests

RELEASED = json.loads(Path(__file__).with_name("op_digests.json").read_text())


@pytest.mark.parametrize("case", RELEASED)
def test_as_in_the_first_release(case):
    assert digests(case) == RELEASED[case]
