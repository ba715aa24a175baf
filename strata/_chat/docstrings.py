"""What a docstring says of a function and of its parameters, in Google's, NumPy's or Sphinx's style."""

import re

_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Keyword Args|Returns|Yields|Raises)(?::[ ]*$|\n-{3,})"
    r"|:(?:param|return|raise))",
    re.MULTILINE,
)


def summary(docstring: str) -> str:
    """The text before the first section."""
    return _SECTION.split(docstring, maxsplit=1)[0].strip()


def parameter_description(docstring: str, name: str) -> str:
    sections = docstring[found.start() :] if (found := _SECTION.search(docstring)) else ""
    # Each style heads an entry in its own way, and continues it on lines that are indented further.
    heads = rf":param (?:[^:\n]+ )?{name}:|(?<= ){name}(?: ?\(.*?\))?:|(?<! ){name}(?: : .*)?$|{name}:"
    entry = re.search(rf"^( *)(?:{heads})(.*(?:\n\1 +\S.*)*)", sections, re.MULTILINE)
    return " ".join(entry[2].split()) if entry else ""
