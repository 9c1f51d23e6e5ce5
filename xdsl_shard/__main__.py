import sys

from xdsl_shard.cli import main

sys.exit(main())
