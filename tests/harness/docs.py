"""The code blocks of the README and the manual, and running them so that no function of theirs is only defined."""

import ast
import re
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from tests.harness.launch import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^(?P<fence> *(?:```+|~~~+))(?P<language>.*)\n(?P<code>(?:.*\n)*?)(?P=fence)$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    name: str  # page#heading; the heading's second block of a language adds "-2"
    language: str
    code: str
    calls: Path | None = None  # a folder where any process notes the functions that it has entered

    def watched(self, folder):
        folder.mkdir()
        return replace(self, calls=folder)

    def source(self):
        tree = ast.parse(self.code)
        for function in _functions(tree) if self.calls else ():
            (note,) = ast.parse(f"open({str(self.calls / str(function.lineno))!r}, 'w').close()").body
            function.body.insert(ast.get_docstring(function) is not None, note)
        return ast.unparse(tree)

    def uncalled(self):
        return [f.name for f in _functions(ast.parse(self.code)) if not (self.calls / str(f.lineno)).exists()]

    def run(self, **given):
        """Run the block in this process, as a script that starts with these names, and return it as a module."""
        module, main = ModuleType("__main__"), sys.modules["__main__"]
        vars(module).update(given)
        sys.modules["__main__"] = module
        try:
            exec(compile(self.source(), self.name, "exec"), vars(module))
        finally:
            sys.modules["__main__"] = main
        return module

    def definitions(self):
        """Run the block up to the end of its last class or function."""
        last = max(node.end_lineno for node in _functions(ast.parse(self.code)))
        return replace(self, code="\n".join(self.code.splitlines()[:last])).run()

    def as_methods_of(self, base, **given):
        """A subclass with the block's functions as methods."""
        names = [node.name for node in ast.parse(self.code).body if isinstance(node, ast.FunctionDef)]
        module = self.run(**given)
        return type(base.__name__, (base,), {name: getattr(module, name) for name in names})

    def patched(self, diff):
        """The block after a diff, whose hunks are separated by ``@@`` and must each fit in exactly one place."""
        code = "\n" + self.code
        for hunk in diff.code.split("@@\n"):
            lines = hunk.splitlines()
            old, new = ("".join(f"\n{line[1:]}" for line in lines if line[:1] != other) + "\n" for other in "+-")
            assert code.count(old) == 1, f"This does not stand exactly once in {self.name}:{old}"
            code = code.replace(old, new)
        return replace(self, code=code[1:])


def _functions(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


def prose_of(text):
    return FENCED.sub("", text)


def anchors_of(text):
    """Each heading as GitHub links to it."""
    headings = re.findall(r"^#+ (.*)", prose_of(text), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def _blocks_of(page):
    text, seen = page.read_text("utf-8"), Counter()
    for found in FENCED.finditer(text):
        name = f"{page.stem}#{anchors_of(text[: found.start()])[-1]}"
        seen[name, found["language"]] += 1
        number = seen[name, found["language"]]
        yield Block(name if number == 1 else f"{name}-{number}", found["language"], found["code"])


BLOCKS = [block for page in PAGES for block in _blocks_of(page)]


def blocks_in(language):
    return {block.name: block for block in BLOCKS if block.language == language}
