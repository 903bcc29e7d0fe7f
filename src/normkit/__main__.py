from normkit._cli import main

if __name__ == "__main__":  # `warm` starts processes that import this again.
    main()
