import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = "fractional_pooling", "volumes", "export_and_serve"


@pytest.fixture(params=NAMES)
def notebook(request):
    return nbformat.read(EXAMPLES / f"{request.param}.ipynb", as_version=4)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


def test_runs_and_draws_as_many_pictures_as_are_stored(notebook, tmp_path):
    stored = pictures(notebook)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    assert pictures(notebook) == stored > 0


def test_is_stored_without_logs_or_paths(notebook):
    assert outputs(notebook)
    for output in outputs(notebook):
        if output.output_type != "display_data":
            assert output.get("name") == "stdout"
            assert not re.search(r"/\w+/|warning|\x1b", output.text, re.IGNORECASE)
