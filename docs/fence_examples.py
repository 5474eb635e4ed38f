"""Show the examples in docstrings as code in the API reference."""

import re

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = re.sub(
                r"(?ms)^(>>> .*?)(?=\n\n|\Z)", r"```pycon\n\1\n```", obj.docstring.value
            )
            obj.docstring.value = fenced
