"""`python -m normkit`, which runs the command where its script is not installed."""

from normkit._command.cli import main

if __name__ == "__main__":  # `warm` starts processes that import this again.
    main()
