"""Usage: on_a_node.py FILE. In this node's own folder, it runs ``lit-loss`` with each list of arguments in the file."""

import json
import os
import sys
from pathlib import Path

from lit_loss.cli import main

if __name__ == "__main__":
    commands = json.loads(Path(sys.argv[1]).read_text())
    os.chdir(f"node{os.environ['GROUP_RANK']}")
    for sys.argv[1:] in commands:
        main()
