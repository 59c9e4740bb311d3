import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from dmft.app import main

ROOT = pathlib.Path(__file__).parents[2]


def check_demo(text, figure):
    rows = [re.findall(r"(\d\.\d+) ± (\d\.\d+)", line) for line in text.splitlines()]
    table = [
        [(float(value), float(error)) for value, error in row] for row in rows if len(row) == 4
    ]
    assert len(table) == 4
    for narrow, _, wide, limit in table:
        assert abs(wide[0] - limit[0]) < 4 * wide[1] < narrow[0] - limit[0]
    assert figure.read_bytes().startswith(b"\x89PNG")


def test_a_bad_path_is_refused_before_the_work(tmp_path):
    with pytest.raises(SystemExit, match="existing folder"):
        main(["demo", "--out", str(tmp_path / "missing" / "figure.png")])


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_a_wheel_installs_a_demo_whose_networks_converge_and_a_git_url_installs_too(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", str(ROOT))
    run(sys.executable, "-m", "venv", "env")
    pip, dmft = (str(tmp_path / "env" / "bin" / name) for name in ("pip", "dmft"))
    run(pip, "install", "--no-compile", *map(str, tmp_path.glob("*.whl")))
    check_demo(run(dmft, "demo"), tmp_path / "dmft-demo.png")
    run(pip, "uninstall", "--yes", "dmft-jax")
    run(pip, "install", "--no-compile", f"git+{ROOT.as_uri()}")
    code = "import dmft; print(len(dmft.data.load('digits').x))"
    assert run(str(tmp_path / "env" / "bin" / "python"), "-c", code).strip() == "1437"
    shutil.rmtree(tmp_path / "env")
