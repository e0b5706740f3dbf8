"""The examples in the manual, the demo and the GPU benchmark all run."""

import json
import re
import runpy
from pathlib import Path

import pytest

from benchmarks import gpu

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_code_blocks_run_and_print_what_is_shown(page, capsys):
    namespace, printed = {}, ""
    for language, block in FENCE.findall(page.read_text()):
        if language == "python":
            exec(block, namespace)
            printed = capsys.readouterr().out
        elif language == "text":
            assert block.strip() in printed


def test_notebook_runs():
    cells = json.loads((ROOT / "notebooks" / "your_own_loss.ipynb").read_text())["cells"]
    namespace = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    assert namespace["boot"].ok.all()


def test_demo(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert "2,000, of which 0 failed" in capsys.readouterr().out


def test_gpu_benchmark_at_a_small_size(tmp_path):
    gpu.main(["--small", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert len(rows) == 2
    assert all(row["Difference, SE"] < 1e-3 for row in rows)
