"""What `import dmft` leaves until it is needed."""

import subprocess
import sys


def test_importing_does_not_load_diffrax():
    code = "import sys, dmft; print('diffrax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
