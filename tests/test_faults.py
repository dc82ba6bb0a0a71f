"""`python -m tests.faults` takes minutes. This notices at once when an edit outdates a fault."""

import pytest

from tests.faults import FAULTS, plant
from tests.support.processes import ROOT


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_can_be_planted(name):
    fault = FAULTS[name]
    text = (ROOT / fault.file).read_text()
    assert compile(plant(fault, text), fault.file, "exec") != compile(text, fault.file, "exec")
