"""`gpu-arbiter status` reads reservations as the plugin does: VectorsSuite uses these too."""

import json

import pytest

from gpu_arbiter.cli.reservations import decode
from support.sessions import ROOT

VECTORS = json.loads((ROOT / "jvm/src/test/resources/reservation-vectors.json").read_text())


@pytest.mark.parametrize("file", VECTORS["files"], ids=lambda file: file["name"])
def test_a_file_is_read_or_refused(file):
    if "error" in file:
        with pytest.raises(ValueError, match=f"^{file['error']}$"):
            decode(file["text"].encode())
    else:
        read = decode(file["text"].encode())
        assert read.budget_bytes == file["budgetBytes"]
        assert read.application_name == file["applicationName"]
