"""Put every exported family in the API reference."""

import prmljax as pj


def on_page_markdown(markdown, **_):
    classes = [getattr(pj, name) for name in pj.__all__ if name[0].isupper()]
    names = [cls.__name__ for cls in classes if issubclass(cls, pj.Distribution)]
    return markdown.replace("<!-- families -->", "\n".join(f"::: prmljax.{n}" for n in names))
