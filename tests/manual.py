"""The code of the README and the manual. As a script, it writes each page's for type checkers."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
_EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
EXAMPLES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := [found.groups() for found in _EXAMPLE.finditer(path.read_text("utf-8"))])
}
"""For each page, its blocks of code, each with the output that is shown after it, or None."""
PROGRAMS = {page: "\n".join(code for code, _ in blocks) for page, blocks in EXAMPLES.items()}

if __name__ == "__main__":
    (folder := ROOT / "build" / "manual").mkdir(parents=True, exist_ok=True)
    for page, code in PROGRAMS.items():
        (folder / f"page_{Path(page).stem.replace('-', '_')}.py").write_text(code, "utf-8")
