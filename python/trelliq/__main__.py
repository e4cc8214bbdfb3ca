import sys

from trelliq._cli import main

sys.exit(main())
