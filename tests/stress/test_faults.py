from tests.faults import FAULTS, plant
from tests.support.processes import ROOT


def test_each_fault_can_still_be_planted():
    for fault in FAULTS.values():
        compile(plant(fault, (ROOT / fault.file).read_text()), fault.file, "exec")
        assert (ROOT / fault.tests.split()[0].partition("::")[0]).exists()
