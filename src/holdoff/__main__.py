import sys

from holdoff.cli import main

sys.exit(main())
