"""A Griffe extension that converts this package's docstring conventions to the form that mkdocstrings parses."""

import re
import textwrap
from typing import Any

import griffe

UNNAMED_RESULT = re.compile(r"^((?:Returns|Yields):\n {4}(?!\w+: ).+\n)((?: {4}.+\n?)+)", re.MULTILINE)
BARE_DOCTEST = re.compile(r"(?<=\n\n)>>> .*\Z", re.DOTALL)
TRAILING_COMMENT = re.compile(r"  # (?!type:|noqa)(.+)")


class DocstringConventions(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        """Parse a wrapped `Returns` paragraph as one item, and a trailing doctest as an `Examples` section."""
        if obj.docstring:
            text = UNNAMED_RESULT.sub(lambda match: match[1] + textwrap.indent(match[2], " " * 4), obj.docstring.value)
            obj.docstring.value = BARE_DOCTEST.sub(lambda m: "Examples:\n" + textwrap.indent(m[0], " " * 4), text)

    def on_attribute_instance(self, *, attr: griffe.Attribute, **kwargs: Any) -> None:
        """Use the trailing comment of a module's constant as its docstring."""
        if attr.parent.is_module and not attr.docstring and (comment := TRAILING_COMMENT.search(attr.source)):
            attr.docstring = griffe.Docstring(comment[1], parent=attr)

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """List the fields of a dataclass or named tuple, with their trailing comments, unless its docstring does."""
        if not cls.docstring or re.search(r"^(Attributes|Args):", cls.docstring.value, re.MULTILINE):
            return
        lines = []
        for name, field in cls.members.items():
            if field.is_attribute and not name.startswith("_") and field.source.startswith(f"{name}:"):
                comment = TRAILING_COMMENT.search(field.source)
                lines.append(f"    {name}: {comment[1] if comment else ''}\n")
        if lines:
            summary, heading, examples = cls.docstring.value.partition("\n\nExamples:")
            cls.docstring.value = f"{summary}\n\nAttributes:\n{''.join(lines).rstrip()}{heading}{examples}"
