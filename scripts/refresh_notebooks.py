"""Run the notebooks and store their outputs, and copy the README's picture from its cell.

python scripts/refresh_notebooks.py [notebooks/accumulation.ipynb ...]
"""

import argparse
import base64
import os
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PICTURE = ROOT / "docs" / "accumulation.png"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
CELL_TIMEOUT_SECONDS = 240


def execute(notebook, folder):
    """Fill in the outputs from a fresh kernel, which works in ``folder`` and imports this checkout."""
    import matplotlib.font_manager  # noqa: F401  Or a kernel builds the font cache, and says so in an output.

    client = NotebookClient(notebook, timeout=CELL_TIMEOUT_SECONDS, record_timing=False, coalesce_streams=True)
    manager = client.create_kernel_manager()
    manager.ip, manager.transport_encryption = "127.0.0.1", "auto"
    with tempfile.TemporaryDirectory() as profile:
        settings = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": profile, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"} | settings
        client.execute(cwd=str(folder), env=environment, cleanup_kc=True)
    notebook.metadata = nbformat.from_dict(METADATA)


def plots(cells):
    """The PNG files that these cells show."""
    shown = (output.get("data", {}) for cell in cells for output in cell.get("outputs", []))
    return [base64.b64decode(data["image/png"]) for data in shown if "image/png" in data]


def pictures(notebook):
    """The plots of the cells that are tagged ``readme-picture``."""
    return plots(cell for cell in notebook.cells if "readme-picture" in cell.metadata.get("tags", []))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS, help="by default, all")
    for path in parser.parse_args(arguments).notebooks:
        notebook = nbformat.read(path, as_version=4)
        for cell in notebook.cells:  # editors add timings and view settings
            cell.metadata = {key: value for key, value in cell.metadata.items() if key == "tags"}
        with tempfile.TemporaryDirectory() as folder:
            execute(notebook, folder)
        nbformat.write(notebook, path)
        print(f"Wrote {path}")
        for picture in pictures(notebook):
            PICTURE.write_bytes(picture)
            print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
