"""PyTorch's own samples for attention and the matrix products, with their gradients."""

import importlib.util
import json

from support.helpers import ROOT, on, output_of, start_python


@on("cpu", "gpu")
def test_pytorchs_samples(place, lacking, pytestconfig):
    if importlib.util.find_spec("expecttest") is None:
        lacking("PyTorch's op_db needs expecttest")
    options = ["--strided"] * (place.name == "gpu" or pytestconfig.getoption("whole_sweeps"))
    output = output_of(start_python(ROOT / "tests/op_db_samples.py", place.device, *options))
    counts = json.loads(output.splitlines()[-1])
    print(counts)
    assert len(counts) == 5
