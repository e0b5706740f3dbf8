"""What an editor or a type checker sees of the public interface."""

import inspect
import re
from pathlib import Path

import pytest

import mest_jax as mx

SCRIPT = """\
import mest_jax as mx
res = mx.fit(lambda mean, y: (y - mean) ** 2, 0.0, [1, 2, 4, 9])
reveal_type(res)
reveal_type(mx.fit(mx.models.linear("y ~ x"), data={}))
reveal_type(res.bootstrap().conf_int())
reveal_type(mx.moments(weighting="cue")(lambda mean, y: y - mean))
mx.fit(lambda mean, y: (y - mean) ** 2, 0.0, [1, 2, 4, 9], clustre="id")
"""


@pytest.mark.slow
def test_a_users_script_is_typed(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(mx.__file__).parents[1])
    (script := tmp_path / "script.py").write_text(SCRIPT)
    report = api.run([str(script), "--follow-imports=silent"])[0]
    assert re.findall(r'Revealed type is "([\w.]+)', report) == [
        "mest_jax.results.result.Result",
        "mest_jax.models.result.ModelResult",
        "numpy.ndarray",
        "mest_jax.problem.model.Model",
    ], report
    assert set(re.findall(r":(\d+): error", report)) == {"7"}, report
    assert "clustre" in report


def test_no_public_annotation_is_a_bare_any():
    from mest_jax.models.result import ModelResult
    from mest_jax.results.many import Fits

    public = [getattr(home, name) for home in (mx, mx.models, mx.studies) for name in home.__all__]
    classes = {base for x in (*public, ModelResult, Fits) for base in getattr(x, "__mro__", ())}
    own = [x for x in (*public, *classes) if getattr(x, "__module__", "").startswith("mest_jax")]
    # The source, because at run time an alias such as PyTree is Any itself.
    bare = re.compile(r"(:|->|\||\[|,) ?Any\b")
    assert [x.__qualname__ for x in own if bare.search(inspect.getsource(x))] == []
