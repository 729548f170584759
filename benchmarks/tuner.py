"""The benchmarks of the search, the verdicts and the spans in turn, on generated data. The grids are saved in DIR.

python -m benchmarks.tuner DIR [--device cuda] [--size 16GiB] [--stores FOLDER]
"""

import sys

from benchmarks import recording, search, verdicts


def main(arguments):
    if not arguments or arguments[0].startswith("-"):
        sys.exit(__doc__)
    folder, *options = arguments
    search.main(["record+live", folder, *options])
    verdicts.main(options)
    recording.main(options)
    search.main(["replay", folder, *options])  # Last, since it alone needs Optuna.


if __name__ == "__main__":
    main(sys.argv[1:])
