"""The project's library stacks and checks. Every session tests the built wheel, which differs from a checkout."""

import shutil
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
nox.options.reuse_venv = "yes"

# conda-forge has CPU builds of old torch, a tenth of the size of PyPI's.
CONDA = "micromamba|mamba|conda"
OLD_STACKS = {
    "2022": ("3.9", "1.13.1"),
    "2023": ("3.10", "2.0.0"),
    "early-2024": ("3.11", "2.3.1"),
    "2024": ("3.11", "2.4.1"),
}
PYTHONS = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
OUTCOMES = Path(".nox/outcomes").absolute()
IN_PARALLEL = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
ON_OTHER_STACKS = "not current_stack and not no_torch"
LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "import-linter==2.18"]


def install_wheel(session):
    # Not create_tmp, which moves TMPDIR into the checkout. Paths there are too long for a socket.
    folder = Path(session.virtualenv.location, "wheel")
    shutil.rmtree(folder, ignore_errors=True)
    session.run_install("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
    (wheel,) = folder.glob("*.whl")
    session.run_install("python", "-m", "pip", "uninstall", "--quiet", "--yes", "dtype-autofix")
    session.install(str(wheel))


def install_stack(session, name):
    if name in OLD_STACKS:
        session.conda_install(f"pytorch={OLD_STACKS[name][1]}=cpu*", "numpy<2", "setuptools<70", channel="conda-forge")
    pins = [line for line in Path(f"stacks/{name}.txt").read_text().splitlines() if not line.startswith("#")]
    deepspeed = [pin for pin in pins if pin.startswith("deepspeed")]
    tools = ["pytest", "pytest-xdist", "hypothesis", "expecttest", "setuptools", "wheel"]
    session.install(*tools, *(pin for pin in pins if pin not in deepspeed))
    if deepspeed:  # Its setup.py imports torch.
        session.install("--no-build-isolation", *pins, "ninja", "py-cpuinfo", env={"DS_BUILD_OPS": "0"})
    install_wheel(session)


def run_tests(session, markers):
    """pyproject.toml explains the markers. Arguments after `--` go to pytest, where another `-m` replaces this one."""
    arguments = [*IN_PARALLEL, "-m", markers, *session.posargs]
    session.run("python", "-m", "pytest", *arguments, env={"OUTCOMES_DIR": str(OUTCOMES)})


@nox.session
def tests(session):
    """The quick tests, on current libraries. `nox -- -m slow` runs the others."""
    install_stack(session, "current")
    session.install("coverage", "build")
    run_tests(session, "not slow")


for _name, (_python, _) in OLD_STACKS.items():

    @nox.session(name=f"stack-{_name}", python=_python, venv_backend=CONDA)
    def old_stack(session, name=_name):
        """The tests that depend on torch's release, on libraries of that year."""
        install_stack(session, name)
        run_tests(session, ON_OTHER_STACKS)


@nox.session(name="stack-2025")
def stack_2025(session):
    """The patches for adapters and DeepSpeed, on later releases of those two, and the tests with torchao."""
    install_stack(session, "2025")
    run_tests(session, "stack_2025")


@nox.session(python=False)
def skipped(session):
    """Fail if a test has been skipped on every stack that ran before this. Tests that need a GPU are not counted."""
    lines = [line.split(" ", 1) for path in OUTCOMES.glob("*") for line in path.read_text().splitlines()]
    ran = {name for outcome, test in lines if outcome == "ran" for name in (test, test.partition("::")[0])}
    if never := sorted({test for _, test in lines} - ran) or not ran:
        session.error(f"skipped on every stack: {never}")


@nox.session
def lint(session):
    session.install(*LINTERS, "executing", "importlib-metadata", "jinja2", "packaging", "wrapt")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    install_wheel(session)  # Only the wheel has the patches inside the package.
    session.run("lint-imports", "--no-cache")


@nox.session(python=PYTHONS, venv_backend=CONDA)
def pythons(session):
    """Start-up, the engine and the CLI, which need no torch, on each Python and on both major versions of wrapt."""
    install_wheel(session)
    session.install("pytest", "pytest-xdist", "coverage", "wrapt>=2")
    run_tests(session, "no_torch")
    session.install("wrapt<2")
    run_tests(session, "no_torch")


@nox.session
def harm(session):
    """Compare the package off and on, bit for bit."""
    install_stack(session, "current")
    session.run("python", "tools/compare.py", *session.posargs)


@nox.session
def refusals(session):
    """Give torch's own samples wrong dtypes, and compare the repairs with casts by hand."""
    install_stack(session, "current")
    session.run("python", "tools/refusals.py", *session.posargs)


@nox.session
def benchmark(session):
    install_stack(session, "current")
    session.run("python", "tools/benchmark.py", *session.posargs)


@nox.session(name="false-alarms")
def false_alarms(session):
    """Run healthy models under diagnose."""
    install_stack(session, "current")
    session.run("python", "tools/false_alarms.py", *session.posargs)


@nox.session
def newest(session):
    """The tests that depend on torch's release, on the newest release of each library."""
    install_stack(session, "newest")
    run_tests(session, ON_OTHER_STACKS)


@nox.session(python=False)
def gates(session):
    """Run each reproducer at the edges of its version range."""
    session.run("nox", "--install-only", "-s", "tests", "newest", *(f"stack-{name}" for name in OLD_STACKS))
    session.run("python", "tools/gates.py", *session.posargs)
