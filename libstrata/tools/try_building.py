"""try_building.py CMAKE FOLDER VENDOR: builds a GPU backend, or else notes in gpus.json why there is none."""

import json
import sys
from pathlib import Path

from find_gpus import UnbuildableError, run


def main(cmake: str, folder: str, vendor: str) -> None:
    try:
        run(cmake, "--build", folder, "--target", f"strata-{vendor}", seconds=None)
    except UnbuildableError as error:
        print(f"The {vendor} backend is left out: {error}", file=sys.stderr)
        for earlier in Path(folder).glob(f"libstrata-{vendor}.*"):
            earlier.unlink()
        record = Path(folder, "generated", "gpus.json")
        record.write_text(json.dumps(json.loads(record.read_text()) | {vendor: {"problem": str(error)}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
