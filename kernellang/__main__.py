"""`python -m kernellang` is the `kernellang` command."""

from kernellang.cli.main import main

if __name__ == "__main__":
    main()
