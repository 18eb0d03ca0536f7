"""An MkDocs hook that adds a page for each repository file or directory outside docs/ that the manual links to.

A link such as `../examples/fit_voxels.py` then works both in a repository browser and in the site. A link to a missing
path is left unchanged, so that MkDocs reports it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
PARENT_LINK_TARGET = re.compile(r"(?<=\]\()\.\./[^)#\s]+")
LANGUAGES = {".py": "python", ".json": "json", ".toml": "toml", ".sh": "bash", ".yml": "yaml", ".cpp": "cpp"}


def resolve_source_path(page_uri: str, target: str) -> Path | None:
    """Return the path that the link `target` on `page_uri` names, or None unless it exists outside docs/."""
    path = ((ROOT / "docs" / page_uri).parent / target).resolve()
    return path if path.exists() and ROOT in path.parents and not path.is_relative_to(ROOT / "docs") else None


def get_page_uri(path: Path) -> str:
    """Return the location of the page for `path`, relative to docs/."""
    return f"source/{path.relative_to(ROOT).as_posix()}.md"


def render_source_pages(path: Path) -> dict[str, str]:
    """Return Markdown by page URI: the text of a file, or the listing of a directory and the pages of its entries."""
    if path.suffix == ".md":  # the changelog, whose links to docs/ must start from source/
        return {get_page_uri(path): path.read_text(encoding="utf-8").replace("](docs/", "](../")}
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_file():
        text = path.read_text(encoding="utf-8")
        fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
        return {get_page_uri(path): f"{title}{fence}{LANGUAGES.get(path.suffix, 'text')}\n{text.rstrip()}\n{fence}\n"}
    entries = sorted(entry for entry in path.rglob("*") if entry.suffix in LANGUAGES)
    names = [entry.relative_to(path).as_posix() for entry in entries]
    pages = {get_page_uri(path): title + "".join(f"- [`{name}`]({path.name}/{name}.md)\n" for name in names)}
    for entry in entries:
        pages |= render_source_pages(entry)
    return pages


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages: dict[str, str] = {}
    for file in files.documentation_pages():
        for target in PARENT_LINK_TARGET.findall(file.content_string):
            if path := resolve_source_path(file.src_uri, target):
                pages |= render_source_pages(path)
    for uri, markdown in pages.items():
        files.append(File.generated(config, uri, content=markdown, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def rewrite_target(match: re.Match[str]) -> str:
        path = resolve_source_path(page.file.src_uri, match[0])
        return posixpath.relpath(get_page_uri(path), posixpath.dirname(page.file.src_uri) or ".") if path else match[0]

    return markdown if page.file.generated_by else PARENT_LINK_TARGET.sub(rewrite_target, markdown)
