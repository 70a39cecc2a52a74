import nbclient
import nbformat
import pytest

from tests.support.data import REPOSITORY_ROOT

NOTEBOOK_PATHS = sorted((REPOSITORY_ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.notebook
@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_committed_notebook_has_outputs_and_executes(path, monkeypatch):
    monkeypatch.setenv("LEVSGL_SMALL", "1")
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    nbclient.execute(notebook, cwd=path.parent)
    output_bundles = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("text/html" in output_bundle for output_bundle in output_bundles)
