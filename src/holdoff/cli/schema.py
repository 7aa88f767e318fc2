"""Print a JSON Schema of the policy file, so that an editor can complete and check it.

Example:

  holdoff schema > holdoff.schema.json

Then, for editors that use Taplo, start the policy file with:

  #:schema ./holdoff.schema.json
"""

import argparse
import json

from holdoff.config.schema import schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="has no effect, since a schema is always JSON")


def run(args: argparse.Namespace) -> int:
    print(json.dumps(schema(), indent=2))
    return 0
