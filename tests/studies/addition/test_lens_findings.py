import pandas as pd

from interp.studies.addition import lens


def test_a_negative_finding_speaks_only_of_the_layers_that_were_run():
    table = pd.DataFrame({"layer": [8, 24], "top1": [0.0, 0.01], "control": 0.01, "n_effective": 200})
    (finding,) = lens.findings(table, first=pd.DataFrame())
    assert "at any layer that was run" in finding and finding.endswith("1% of problems at layer 24.")
