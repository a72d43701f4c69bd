"""The pages of the manual, and their code."""

import re
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
FOR_USERS = {page.name: page for page in (PROJECT / "README.md", *PROJECT.glob("docs/*.md"))}
ALL = sorted([*PROJECT.glob("[A-Z]*.md"), *PROJECT.glob("docs/**/*.md")])
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def blocks(name, side="+"):
    """A page's Python. Of a diff, that is one side."""

    def applied(diff):
        return "\n".join(line[1:] for line in diff.splitlines() if line[:1] in f" {side}")

    return [
        code if language == "python" else applied(code)
        for language, code in _FENCE.findall(FOR_USERS[name].read_text())
        if language in ("python", "diff")
    ]


def prose(page):
    return _FENCE.sub("", page.read_text())


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
