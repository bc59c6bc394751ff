"""The docs against the code. To rewrite the table of settings: python -m tests.unit.test_docs"""

import re

import pytest

from daskslurm.settings.options import OPTIONS, flag
from tests.lab.user import PROJECT

SETTINGS = PROJECT / "docs/settings.md"
HEADER = "| Flag | Default | Meaning |\n|---|---|---|\n"
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def with_tables(page):
    def row(name, option):
        usage = " ".join(filter(None, [option.short and f"{option.short},", flag(name), option.kind.metavar]))
        meaning = option.help + " Repeatable." * option.kind.repeats
        return (
            "| "
            + " | ".join(cell.replace("|", r"\|") for cell in (f"`{usage}`", option.shown_default, meaning))
            + " |\n"
        )

    tables = (
        HEADER + "".join(row(*item) for item in OPTIONS.items() if item[1].verb == verb) for verb in ("up", "submit")
    )
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: next(tables), page)


def test_the_settings_page_lists_what_is_declared():
    page = SETTINGS.read_text()
    assert page.count(HEADER) == 2 and with_tables(page) == page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


if __name__ == "__main__":
    SETTINGS.write_text(with_tables(SETTINGS.read_text()))
