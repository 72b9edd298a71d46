"""A Griffe extension. Without it the code under a docstring's "Example:" would be rendered as prose."""

import re
import textwrap

import griffe

EXAMPLE = re.compile(r"^Example:\n((?:(?:    .*)?\n)+)", re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(fenced, obj.docstring.value + "\n").rstrip()


def fenced(section: re.Match[str]) -> str:
    code = textwrap.dedent(section[1]).strip()
    if "```" not in code:
        language = "pycon" if code.startswith(">>>") else "python"
        code = f"```{language}\n{code}\n```"
    return f"Examples:\n{textwrap.indent(code, '    ')}\n\n"
