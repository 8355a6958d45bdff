import sys

from dtype_autofix.cli import main

sys.exit(main())
