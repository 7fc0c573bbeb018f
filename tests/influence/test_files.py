import json
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_lora.errors import InputError
from lightning_lora.influence.files import FORMAT, read_result_manifest, read_scored_ids

SAMPLE = Path(__file__).parents[1] / "samples/v1/influence"


def test_a_result_is_read_without_torch():
    code = (
        "import sys, pathlib; from lightning_lora.influence import files; folder = pathlib.Path(sys.argv[1]);"
        "assert files.read_result_manifest(folder)['version'] == 1 and files.read_scored_ids(folder);"
        "assert not {'torch', 'lightning'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, SAMPLE], check=True)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"format": FORMAT, "version": 2}, "has format version 2"),
        ({"format": "lightning_lora.gradients", "version": 1}, "is not the manifest of influence results"),
        ({"format": FORMAT}, "is damaged.*Score the rows again"),
    ],
)
def test_a_manifest_that_cannot_be_used_is_refused(tmp_path, manifest, message):
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        read_result_manifest(tmp_path)


def test_a_result_without_its_scores_has_no_ids(tmp_path):
    assert read_scored_ids(tmp_path) is None
