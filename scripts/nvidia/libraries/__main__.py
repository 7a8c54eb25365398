"""Records one group of library calls: `python -m scripts.nvidia.libraries GROUP OUT`."""

import argparse
from pathlib import Path

from scripts.nvidia.libraries import flash, operators, products, transformer

RECORDERS = {
    "products": products.record,
    "operators": operators.record,
    "transformer": transformer.record,
    "flash": flash.record,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("group", choices=RECORDERS)
parser.add_argument("out", type=Path)
arguments = parser.parse_args()
RECORDERS[arguments.group](arguments.out)
