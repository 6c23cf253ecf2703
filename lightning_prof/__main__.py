import sys

from lightning_prof._imports import own_imports

with own_imports():  # `python -m` puts the working folder first on the path
    from lightning_prof.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
