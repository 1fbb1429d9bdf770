"""Real data, from a folder of public files beside the checkout or in TEST_FILES."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.support import reference
from tests.support.reference import assert_same_bits
from tests.support.server import ROOT, problem

FILES = Path(os.environ.get("TEST_FILES", ROOT.parent / "shared" / "files"))
pytestmark = pytest.mark.skipif(not FILES.is_dir(), reason="the public files are not here")


@pytest.mark.parametrize(("name", "total"), [("delay", None), ("distance", 145847125), ("time", 2755170.166)])
def test_flights(server, name, total):
    x = pa.ipc.open_file(FILES / "flights-200k.arrow").read_all()[name].to_numpy()
    for order in ("asc", "desc"):
        expected = reference.argsort(x, order)
        assert_same_bits(server.sort(x, order=order), x[expected])
        assert_same_bits(server.sort(x, order=order, output="indices"), expected)
    assert server.post("scan", x).headers["sortyard-device"] == server.kind
    sums = server.scan(x)
    np.testing.assert_allclose(sums, reference.scan(x), rtol=2**-23 if x.dtype.kind == "f" else 0)
    assert total is None or sums[-1] == pytest.approx(total, abs=0.25)


def test_precipitation(plain):
    text = (FILES / "annual-precip.json").read_text()
    values = json.loads(text)["values"]
    problem(plain.post("sort", text, by="values"), 422, "unsupported_type")
    assert plain.post("sort", json.dumps(values)).json() == sorted(values)
