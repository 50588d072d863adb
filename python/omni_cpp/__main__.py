import sys

from omni_cpp.cli import main

sys.exit(main())
