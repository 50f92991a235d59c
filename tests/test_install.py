"""Installed away from the checkout, and the doctor."""

import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import needs
import pytest
from test_pythons import VERSIONS

ROOT = needs.ROOT
LIBRARIES = [
    f"libgpuleak_{name}.so" for name in ["cuda", "heap", "host", "opencl", "openmp", "rocr"]
]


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


def test_from_the_wheel_with_no_compiler(pair, checkout):
    needs.packages("auditwheel", "build", "twine")
    (checkout / "scripts").mkdir()
    shutil.copy(ROOT / "scripts" / "dist", checkout / "scripts")
    # The packages are here already, and installing them again would move the editable install.
    (checkout / "scripts" / "environment").write_text(
        f"set -e; cd {checkout}; PATH={Path(sys.executable).parent}:$PATH\n"
        "need_system_packages() { :; }; need_python_packages() { :; }"
    )
    assert pair.execute([checkout / "scripts" / "dist"]).output.count("PASSED") == 2
    (wheel,) = checkout.glob("dist/*manylinux*.whl")
    assert install(pair, wheel, CC="no-such-compiler")[1] == LIBRARIES
    (packages,) = pair.path.glob(".env/lib/*/site-packages")
    load = "from pytest_gpuleak import native; [native.load(n[11:-3]) for n in %r]"
    for version in VERSIONS:
        python = needs.toolchain(f"python-{version}") / "bin" / "python"
        command = [python, "-c", load % LIBRARIES]
        assert pair.execute(command, {"PYTHONPATH": str(packages)}) == (0, "", None)


@pytest.fixture
def git_url(checkout):
    git = [needs.program("git"), "-C", checkout, "-c", "user.name=test"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add all"]):
        subprocess.run([*git, "-c", "user.email=test@invalid", *command], check=True)
    return f"git+{checkout.as_uri()}"


def test_from_a_git_url(pair, git_url):
    assert install(pair, git_url)[1] == LIBRARIES


def test_from_a_git_url_with_no_compiler(pair, git_url):
    python, libraries = install(pair, git_url, CC="no-such-compiler")
    assert libraries == []
    doctor = pair.execute([python, "-m", "pytest_gpuleak", "--no-self-test"])
    assert "install a C compiler" in " ".join(doctor.output.split())


def test_the_github_recipes(project):
    actionlint = needs.toolchain("actionlint") / "bin" / "actionlint"
    recipes = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "ci.md").read_text(), re.DOTALL)
    installs = re.findall(r"pip install (.*)", "".join(recipes))
    assert installs and all("@ git+" in line or "/" in line for line in installs)
    workflows = [recipe for recipe in recipes if "runs-on" in recipe]
    assert workflows
    for workflow in workflows:
        assert project.write(workflow, "it.yml").execute([actionlint, "it.yml"]) == (0, "", None)


def test_the_doctor_fails_if_a_self_test_raises(project):
    source = """
        import mmap
        def refuse(*arguments): raise OSError("no maps today")
        mmap.mmap = refuse
    """
    project.write(source, "sitecustomize.py")
    outcome = project.python("-m", "pytest_gpuleak", env={"PYTHONPATH": str(project.path)})
    assert (outcome.status, "no maps today" in " ".join(outcome.output.split())) == (1, True)


def test_the_doctor_sees_a_leak_on_each_working_meter(project):
    needs.opencl_device()
    outcome = project.python("-m", "pytest_gpuleak")
    rows = {line.split()[0]: line for line in outcome.output.splitlines()}
    assert outcome.status == 0
    for meter in ("malloc", "pymalloc", "rss", "locked", "opencl-layer", "pyopencl"):
        assert "saw a planted leak" in rows[meter]
    untested = [name for name, row in rows.items() if "works" in row and "saw a plant" not in row]
    assert untested == ["openmp"]  # a leak of its kind needs an offload compiler
    assert "unavailable" in rows["rocm-smi"] or Path("/sys/class/kfd").exists()
