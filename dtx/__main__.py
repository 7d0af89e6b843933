"""The entry of the `dtx` command."""

import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        from dtx import cli

        cli.main()
    except KeyboardInterrupt:  # while the command line's own modules load
        sys.exit(_INTERRUPTED)


if __name__ == "__main__":
    main()
