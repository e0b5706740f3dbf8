"""The examples in the manual, the demo and the GPU benchmark all run."""

import inspect
import json
import re
import runpy
from pathlib import Path

import pytest

import mest_jax as mx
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


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_hold_their_outputs(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    namespace = {}
    for cell in cells:
        exec("".join(cell["source"]), namespace)
    kinds = {output["output_type"] for cell in cells for output in cell["outputs"]}
    assert kinds
    assert "error" not in kinds


def test_the_reference_names_everything_public():
    members = [*dir(mx.Result), *dir(mx.Bootstrap), *inspect.signature(mx.fit).parameters]
    public = {name for name in (*mx.__all__, *members) if not name.startswith("_")} - {"of"}
    assert public <= set(
        re.findall(r"\w+", " ".join(re.findall("`(.*?)`", (ROOT / "docs/api.md").read_text())))
    )


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", FENCE.sub("", page.read_text())
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall("^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    homes = ROOT / "mest_jax", ROOT / "mest_jax/engine"
    assert names and not [name for name in names if not any((at / name).exists() for at in homes)]


def test_demo(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert "2,000, of which 0 failed" in capsys.readouterr().out


@pytest.mark.slow
def test_gpu_benchmark_at_a_small_size(tmp_path):
    gpu.main(["--small", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert len(rows) == 3
    assert all(row["Difference, SE"] < 1e-3 for row in rows)
