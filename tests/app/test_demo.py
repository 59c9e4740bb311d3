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


@pytest.mark.slow
def test_the_demo_shows_networks_converging(tmp_path, capsys):
    main(["demo", "--out", str(tmp_path / "figure.png")])
    check_demo(capsys.readouterr().out, tmp_path / "figure.png")


def test_a_bad_path_is_refused_before_the_work(tmp_path):
    with pytest.raises(SystemExit, match="existing folder"):
        main(["demo", "--out", str(tmp_path / "missing" / "figure.png")])


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_a_wheel_and_a_git_url_both_install_a_working_demo(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", str(ROOT))
    run(sys.executable, "-m", "venv", "env")
    pip, dmft = (str(tmp_path / "env" / "bin" / name) for name in ("pip", "dmft"))
    for source in (*map(str, tmp_path.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        run(pip, "install", source)
        check_demo(run(dmft, "demo"), tmp_path / "dmft-demo.png")
        run(pip, "uninstall", "--yes", "dmft-jax")
        (tmp_path / "dmft-demo.png").unlink()
    shutil.rmtree(tmp_path / "env")
