"""Installed away from the checkout, and the doctor."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import needs
import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "pytest_gpuleak", copy / "pytest_gpuleak", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "MANIFEST.in"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(project, source, **env):
    """Into a fresh environment, which then also finds pytest and psutil where we have them."""
    home = project.path / ".env"
    venv.create(home)
    (packages,) = home.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    assert (
        project.execute([*pip, "--no-cache-dir", f"--target={packages}", source], env).status == 0
    )
    (packages / "shared.pth").write_text("\n".join(site.getsitepackages()))
    del project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"], project.env["PYTEST_PLUGINS"]
    conftest = f"""
        import sys, pytest_gpuleak
        assert "{home}" in pytest_gpuleak.__file__
        def pytest_terminal_summary():
            ours = [m for name, m in sys.modules.items() if name.startswith("pytest_gpuleak.")]
            print("rewritten:", [m.__name__ for m in ours if hasattr(m.__loader__, "mark_rewrite")])
    """
    project.write(conftest, "conftest.py")
    python = home / "bin" / "python"
    arguments = "--gpuleak", "--gpuleak-max-runs=16", "--gpuleak-html=page.html", "test_it.py"
    outcome = project.execute([python, "-m", "pytest", *arguments])
    assert "1 failed, 1 passed" in outcome.last_line
    assert "KiB of host memory per run" in outcome.output
    assert "rewritten: ['pytest_gpuleak.runner']" in outcome.output  # the rest use their bytecode
    return python, sorted(path.name for path in packages.glob("pytest_gpuleak/native/*.so"))


def test_from_a_wheel_built_from_the_source_archive(pair, checkout):
    assert pair.python("-m", "build", "--no-isolation", checkout).status == 0
    _, libraries = install(pair, *checkout.glob("dist/*.whl"))
    assert libraries == ["libgpuleak_cuda.so", "libgpuleak_host.so", "libgpuleak_opencl.so"]


def test_from_a_git_url_with_no_compiler(pair, checkout):
    git = [
        needs.program("git"),
        "-C",
        checkout,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@invalid",
    ]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add all"]):
        subprocess.run([*git, *command], check=True)
    python, libraries = install(pair, f"git+{checkout.as_uri()}", CC="no-such-compiler")
    assert libraries == []
    doctor = pair.execute([python, "-m", "pytest_gpuleak", "--no-self-test"])
    assert "install a C compiler" in " ".join(doctor.output.split())


def test_the_doctor_sees_a_leak_on_each_working_meter(project):
    needs.opencl_device()
    outcome = project.python("-m", "pytest_gpuleak")
    rows = {line.split()[0]: line for line in outcome.output.splitlines()}
    assert outcome.status == 0
    for meter in ("malloc", "pymalloc", "rss", "locked", "opencl-layer", "pyopencl"):
        assert "saw a planted leak" in rows[meter]
    assert all("saw a planted" in row for row in rows.values() if "works" in row)
    assert "unavailable" in rows["rocm-smi"] or Path("/sys/class/kfd").exists()
