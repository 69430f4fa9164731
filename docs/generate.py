"""Rewrite the table that ends settings.md, from the settings themselves."""

from pathlib import Path

from esmm.cli.options import FLAGS, default_text
from esmm.settings import EVALUATE_SETTINGS, PREDICT_SETTINGS, Settings

PAGE = Path(__file__).with_name("settings.md")
HEADER = "| Group | Flag | Default | Meaning | Also in |"


def table():
    lines = [HEADER, "| --- " * 5 + "|"]
    for name, (group, placeholder, repeats) in FLAGS.items():
        flag = f"--{name.replace('_', '-')} {placeholder}".strip().replace("|", r"\|")
        commands = {"predict": PREDICT_SETTINGS, "evaluate": EVALUATE_SETTINGS}
        also = ", ".join(command for command, names in commands.items() if name in names)
        meaning = Settings.model_fields[name].description
        lines.append(
            f"| {group} | `{flag}`{'…' * repeats} | {default_text(name)} | {meaning} | {also} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADER)[0] + table(), "utf-8")
