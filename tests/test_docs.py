"""The docs' examples run as written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/warehouse.md", "docs/python.md"])
def test_examples(page, cli):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    for language, code in sorted(blocks, key=lambda block: "esmm simulate" not in block[1]):
        if language == "python":
            exec(code, {})
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "esmm":
                result = cli(*arguments)
                assert result.status == 0, result.err


def test_the_settings_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    assert generator["PAGE"].read_text("utf-8").endswith(generator["table"]())
