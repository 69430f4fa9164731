"""The docs' examples run as written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    "warehouse",
    "python",
    "methods",
    "evaluation",
    "production",
    "history",
    "funnels",
    "deciding",
    "columns",
    "model",
    "model-file",
    "settings",
]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in PAGES),
        pytest.param("docs/workers.md", marks=pytest.mark.slow),
    ],
)
def test_examples(page, cli):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    names = {}
    for language, code in sorted(blocks, key=lambda block: "esmm simulate" not in block[1]):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "esmm":
                result = cli(*arguments)
                assert result.status == 0, result.err


def test_the_settings_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    assert generator["PAGE"].read_text("utf-8").endswith(generator["table"]())
