"""A MkDocs hook for the pages whose text is kept elsewhere: the commands and the changelog."""

from pathlib import Path

from typer.main import get_command

from countermand.cli.app import app


def on_page_markdown(markdown: str, page, **_: object) -> str:
    if page.file.src_uri == "changelog.md":
        return Path("CHANGELOG.md").read_text().replace("](docs/", "](")
    if page.file.src_uri == "reference/commands.md":
        return markdown + "".join(_sections())
    return markdown


def _sections():
    group = get_command(app)
    root = group.context_class(group, info_name="countermand", terminal_width=88)
    for name in group.list_commands(root):
        command = group.get_command(root, name)
        help = command.get_help(command.context_class(command, parent=root, info_name=name))
        yield f"\n## {name}\n\n```text\n{help}\n```\n"
