"""MkDocs hooks that add the pages which the site has and `docs/` lacks.

The manual is written to be read in the repository, so its links may lead to the README, the changelog or a source file.
Each of those becomes a page here. The reference is made from the library's docstrings and tables.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

import replaybench
from replaybench.memory.policies import POLICIES
from replaybench.methods.table import LOSSES, METHODS
from replaybench.selection.strategies import RECIPES
from replaybench.settings.presets import PRESETS
from replaybench.settings.protocols import PROTOCOLS
from replaybench.spec import Spec

ROOT = Path(__file__).resolve().parents[1]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")
TABLE_MARKER = re.compile(r"^<!-- (table \S+|end) -->$", re.MULTILINE)

# Each page of the Python reference: its file, its title and its names.
API_PAGES = {
    "experiments": ("Experiments", ["run", "compare", "study", "judge", "recommend", "load_results", "write_report"]),
    "buffer": ("The replay buffer", ["ReplayBuffer", "memory.buffer.Draw", "parts"]),
    "trainers": (
        "Trainers",
        [
            "integrations.transformers.ReplayTrainer",
            "integrations.transformers.ReplayMixin",
            "integrations.lightning.ReplayCallback",
            "deploy.trainer_for",
        ],
    ),
    "models": (
        "Classifiers and saved models",
        ["IncrementalClassifier", "load_model", "saved.model.SavedModel", "deploy.labelled_batches"],
    ),
    "parts": ("Losses and methods", ["Loss", "Method"]),
    "metrics": ("Metrics and errors", ["metrics", "ReplayBenchError"]),
}
# These also have members without an underscore that only the library or its host framework calls.
_SHARED_HOOKS = ["begin_task", "end_task", "conflict"]
PUBLIC_MEMBERS = {
    "parts": replaybench.parts.__all__,
    "Loss": ["new", "old", "total", "store", *_SHARED_HOOKS],
    "Method": ["gradients", "apply", "predict", "stream_conflict", *_SHARED_HOOKS],
    "integrations.transformers.ReplayTrainer": [],
    "integrations.transformers.ReplayMixin": [],
    "integrations.lightning.ReplayCallback": [],
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    written = {f"docs/{file.src_uri}": file.content_string for file in files.documentation_pages()}
    written |= {path: _read(path) for path in ROOT_PAGES}
    pages = {address: written[path] for path, address in ROOT_PAGES.items()} | _reference()
    for address, content in pages.items():
        files.append(File.generated(config, address, content=content))

    linked = {_resolved(link, path) for path, text in written.items() for link in LINK.findall(text)}
    for path in sorted(linked - ROOT_PAGES.keys()):
        if not path.startswith("docs/"):
            listing = f"# {path}\n\n````{Path(path).suffix[1:]}\n{_read(path)}````\n"
            files.append(File.generated(config, _address(path), content=listing, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    address = page.file.src_uri
    if address.startswith("source/"):
        return markdown
    path = next((path for path in ROOT_PAGES if ROOT_PAGES[path] == address), f"docs/{address}")

    def on_site(link: re.Match[str]) -> str:
        return posixpath.relpath(_address(_resolved(link[0], path)), posixpath.dirname(address) or ".")

    # A marker that touches a table would be read as one of its rows.
    return LINK.sub(on_site, TABLE_MARKER.sub("", markdown))


def _read(path: str) -> str:
    return (ROOT / path).read_text(encoding="utf-8")


def _resolved(link: str, page: str) -> str:
    """Where a page's link leads, from the root of the repository."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _address(path: str) -> str:
    """Where a file of the repository is on the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return ROOT_PAGES.get(path, f"source/{path}.md")


def _reference() -> dict[str, str]:
    listed = {name for _, names in API_PAGES.values() for name in names}
    if missing := set(replaybench.__all__) - listed:
        raise LookupError(f"add these public names to API_PAGES: {', '.join(sorted(missing))}")
    pages = {name: _api_page(title, names) for name, (title, names) in API_PAGES.items()}
    pages |= {"settings": _settings_page(), "names": _names_page()}
    return {f"reference/{name}.md": content for name, content in pages.items()}


def _api_page(title: str, names: Iterable[str]) -> str:
    blocks = [f"# {title}"]
    for name in names:
        block = f"::: replaybench.{name}"
        if name in PUBLIC_MEMBERS:
            members = PUBLIC_MEMBERS[name]
            block += f"\n    options:\n      members: {members}\n      inherited_members: {members}"
        blocks.append(block)
    return "\n\n".join(blocks)


def _settings_page() -> str:
    rows = [
        (f"`{name}`", "" if field.default is None else f"`{field.default}`", field.description or "")
        for name, field in Spec.model_fields.items()
    ]
    return (
        "# All settings\n\n"
        "Give a setting as `--set key=value`, or as a keyword in Python. Data sets, methods, protocols and presets "
        "change some of these defaults, as [the guide to the settings](../settings.md) explains. "
        "Each result lists the values that its run used.\n\n" + _table(("Setting", "Default", "Meaning"), rows)
    )


def _names_page() -> str:
    groups = [
        ("Strategies", "--select NAME", "strategies.md", RECIPES),
        ("Storage policies", "--set keep=NAME", "strategies.md#storage-policies", POLICIES),
        ("Methods", "--method NAME", "settings.md#the-learner", METHODS),
        ("Losses", "--set loss=NAME", "settings.md#replay", LOSSES),
        ("Protocols", "--protocol NAME", "protocols.md", PROTOCOLS),
        ("Presets", "--preset NAME", "recommend.md#the-best-preset", PRESETS),
    ]
    blocks = ["# Strategies, methods and protocols", "`replaybench list` prints these names too."]
    for title, option, guide, entries in groups:
        rows = [(f"`{name}`", entry.summary) for name, entry in entries.items()]
        blocks += [f"## {title}", f"Choose one with `{option}`. [The guide](../{guide}) has the details."]
        blocks.append(_table(("Name", "What it is"), rows))
    return "\n\n".join(blocks)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
