"""The code of the README and the manual. As a script, it writes each page's for type checkers."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROGRAMS = {
    path.name: "\n".join(blocks)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}

if __name__ == "__main__":
    (folder := ROOT / "build" / "manual").mkdir(parents=True, exist_ok=True)
    for page, code in PROGRAMS.items():
        (folder / f"page_{Path(page).stem.replace('-', '_')}.py").write_text(code, "utf-8")
