"""The `moemesh` command. All but two subcommands are those of the program inside the package."""

import sys

from ._commands.programs import CommandError, become_moemesh


def main() -> None:
    words = sys.argv[1:]
    try:
        if words[:1] == ["serve"]:
            from ._commands.serve import serve

            sys.exit(serve(words[1:]))
        if words[:1] == ["compare"]:
            from ._commands.compare import compare

            sys.exit(compare(words[1:]))
        become_moemesh(words)
    except (CommandError, OSError) as error:
        sys.exit(f"moemesh: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
