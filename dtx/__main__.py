"""The entry point of the `dtx` command and of `python -m dtx`."""

import sys

_INTERRUPTED = 130


def main() -> None:
    try:
        from dtx import cli

        cli.main()
    except KeyboardInterrupt:
        # Ctrl-C came while `cli` was being imported. After that, `cli.main` handles it.
        sys.exit(_INTERRUPTED)


if __name__ == "__main__":
    main()
