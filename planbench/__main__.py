"""`python -m planbench`."""

import sys

from planbench.command import main

sys.exit(main())
