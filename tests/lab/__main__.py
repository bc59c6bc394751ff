"""A lab to try things on, as root: python -m tests.lab up [NODES] | run COMMAND... | root HOST COMMAND... | down"""

import os
import sys

from tests.lab.slurm import Lab, obstacle

lab = Lab("/var/tmp/daskslurm-lab")
match sys.argv[1:]:
    case ["up", *count]:
        if problem := obstacle():
            sys.exit(problem)
        lab.up(*map(int, count))
    case ["run", *argv] if argv:
        os.execvp("sh", lab.as_user(argv))
    case ["root", host, *argv] if argv:
        os.execvp("sh", lab[host].enter(["env", f"SLURM_CONF={lab.conf}", *argv]))
    case ["down"]:
        lab.down()
    case _:
        sys.exit(__doc__)
