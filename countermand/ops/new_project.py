"""Writes a new project from `project_template/`.

Those files end in `.in`, so that no tool takes them for modules of this package.
"""

from pathlib import Path

from countermand.model.errors import UsageError

_TEMPLATE = Path(__file__).with_name("project_template")


def write(folder: Path) -> list[Path]:
    """Gives the files that it wrote. If any is there already, it writes none."""
    files = {
        folder / source.relative_to(_TEMPLATE).with_suffix(""): source
        for source in sorted(_TEMPLATE.rglob("*.in"))
    }
    try:
        taken = {path for path in files if path.exists() or path.is_symlink()}
        taken |= {path.parent for path in files if path.parent.is_file()}
        if taken:
            names = ", ".join(str(path.relative_to(folder)) for path in sorted(taken))
            raise UsageError(f"{folder} already has {names}; choose a new or an empty folder")
        for path, source in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    return [*files]
