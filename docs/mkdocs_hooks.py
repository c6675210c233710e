"""Hooks for MkDocs, which let the same Markdown serve on GitHub and in the built site.

The pages link to the README, the changelog and source files by their paths in the repository. The site holds only
`docs/`, so each such file becomes a page, and the links are pointed at it. The API reference is filled in from the
package's list of public names.
"""

import posixpath
import re
from collections import defaultdict
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
REFERENCE_MARKER = "<!-- generated reference -->"


def on_files(files, config):
    pages = {f"docs/{file.src_uri}": file.content_string for file in files.documentation_pages()}
    pages |= {path: (ROOT / path).read_text() for path in TOP_PAGES}
    linked = {target(path, link) for path, text in pages.items() for link in RELATIVE_LINK.findall(text)}

    for path in sorted(linked | set(TOP_PAGES)):
        if path in TOP_PAGES:
            files.append(File.generated(config, page_of(path), content=pages[path]))
        elif page_of(path).startswith("source/") and (ROOT / path).is_file():
            files.append(File.generated(config, page_of(path), content=source_listing(path)))
    return files


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown
    path = next((path for path, top in TOP_PAGES.items() if top == uri), f"docs/{uri}")

    def link_in_site(match):
        return posixpath.relpath(page_of(target(path, match[0])), posixpath.dirname(uri) or ".")

    markdown = RELATIVE_LINK.sub(link_in_site, markdown)
    return markdown.replace(REFERENCE_MARKER, api_reference()) if uri == "api.md" else markdown


def target(path, link):
    """The repository path that a relative link in the file `path` points to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))


def page_of(path):
    """The place in the site of a file in the repository."""
    if path in TOP_PAGES:
        return TOP_PAGES[path]
    if path.startswith("docs/") and not path.endswith(".py"):
        return path.removeprefix("docs/")
    return f"source/{path}.md"


def source_listing(path):
    language = "python" if path.endswith((".py", ".pyi")) else "text"
    return f"---\nsearch: {{exclude: true}}\n---\n# {path}\n\n````{language}\n{(ROOT / path).read_text()}````\n"


def api_reference():
    """A mkdocstrings directive for each public name, under a heading for its subject or its public module."""
    package = griffe.load("interp", search_paths=[ROOT])
    stub = (ROOT / "interp/__init__.pyi").read_text()
    subjects, modules = defaultdict(list), {}
    for name in re.findall(r"\b(\w+) as \1\b", stub):
        member = package[name]
        if member.is_module:
            modules[f"interp.{name}"] = [f"interp.{name}.{inner}" for inner in public_names(member)]
        else:
            subjects[member.canonical_path.split(".")[1].capitalize()].append(f"interp.{name}")

    sections = subjects | modules | {"interp.cli": ["interp.cli.main"]}
    lines = []
    for heading, names in sections.items():
        lines += [f"## {heading}", *(f"::: {name}" for name in names)]
    return "\n\n".join(lines)


def public_names(module):
    """The module's `__all__`, or else the names that it defines without a leading underscore."""
    return module.exports or [name for name in module.members if name[0] != "_" and name not in module.imports]
