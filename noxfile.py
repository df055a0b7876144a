"""`nox` runs what CI runs on any machine. `nox -l` lists the rest."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "uv|venv"

PROJECT = nox.project.load_toml("pyproject.toml")
EVERYTHING = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"
DISTRIBUTIONS = sorted(str(path.parent) for path in Path("plugins").glob("olane-*/pyproject.toml"))
BENCHMARKS = [
    "peers",
    "durable",
    "processes",
    "search",
    "learned_paths",
    "files",
    "features",
    "viewer",
    "adapter",
]
BENCHMARKS += ["interfaces", "agents_hook", "broker", "mcp_calls", "stores", "threads"]
BENCHMARKS += ["bill", "costs", "front_ends"]


def install(session, *packages, groups=()):
    grouped = nox.project.dependency_groups(PROJECT, *groups)
    # Without bytecode, each process that a test starts would compile the SDKs again.
    session.env["UV_COMPILE_BYTECODE"] = "1"
    session.install("--constraint", "requirements.lock", *packages, *grouped)


@nox.session
def lint(session):
    """ruff on everything."""
    install(session, "ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session):
    """mypy --strict on the source, and both checkers on what users' code sees."""
    install(session, "--editable", EVERYTHING, groups=["types", "outside"])
    session.run("mypy")
    session.run("mypy", "tests/typed_results.py")
    session.run("pyright", "tests/typed_results.py")


@nox.session
def tests(session):
    """The default tests and the layer check, on the installed package with every extra."""
    install(session, EVERYTHING, groups=["outside"])
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
def outside(session):
    """The longer tests, against real programs: npm packages, Chromium, MCP servers."""
    install(session, EVERYTHING, groups=["outside"])
    session.run("pytest", "-m", "outside", *session.posargs)


@nox.session
@nox.parametrize("folder", DISTRIBUTIONS, ids=[Path(folder).name for folder in DISTRIBUTIONS])
def distributions(session, folder):
    """A separate distribution, against its real servers. `.ci/install-engines` installs those."""
    install(session, ".[test]", *DISTRIBUTIONS, groups=["types", "outside"])
    session.chdir(folder)
    session.run("mypy", "--strict", "src")
    session.run("pytest", *session.posargs)


@nox.session
def soak(session):
    """Runs of many minutes, such as 5,000 random kills."""
    install(session, EVERYTHING, groups=["outside"])
    session.run("pytest", "-m", "soak", *session.posargs)


@nox.session
def simulation(session):
    """The simulator: `nox -s simulation -- --seed S --lanes N`."""
    install(session, ".[test]")
    session.run("python", "-m", "simulation", *session.posargs, env={"PYTHONPATH": "tests"})


@nox.session
def simulation_check(session):
    """Puts old faults back, one at a time, to see that the simulator finds each."""
    install(session, ".[test]")
    session.run("python", "-m", "simulation.check", *session.posargs, env={"PYTHONPATH": "tests"})


@nox.session
def local_model(session):
    """The tests that run the real local model. It is downloaded once."""
    install(session, EVERYTHING, groups=["outside"])
    session.run("pytest", "-m", "local_model", *session.posargs)


@nox.session
def real_services(session):
    """One lane on each real service that OLANE_CHECK_* names. It costs money: docs/models.md."""
    install(session, EVERYTHING, *session.posargs)
    session.run("python", "tests/real_services.py")


@nox.session
def benchmarks(session):
    """Olane beside its peers. Name scripts after `--` to run only those."""
    install(session, EVERYTHING, groups=["outside", "benchmarks"])
    missed = []
    for name in session.posargs or BENCHMARKS:
        try:
            session.run("python", f"benchmarks/{name}.py")
        except nox.command.CommandFailed:
            missed.append(name)
    if missed:
        session.error(f"Targets were missed in: {', '.join(missed)}")


@nox.session
def engine_benchmarks(session):
    """PostgreSQL, Temporal and NATS, which `.ci/install-engines` installs."""
    install(session, ".[test]", *DISTRIBUTIONS, groups=["types"])
    for name in ("postgres", "engines"):
        session.run("python", f"benchmarks/{name}.py")


@nox.session
def lock(session):
    """Pin every dependency in requirements.lock."""
    session.install("uv")
    wanted = [*nox.project.dependency_groups(PROJECT, *PROJECT["dependency-groups"])]
    for folder in (".", *DISTRIBUTIONS):
        project = nox.project.load_toml(f"{folder}/pyproject.toml")["project"]
        for group in (project["dependencies"], *project.get("optional-dependencies", {}).values()):
            wanted += [each for each in group if not each.startswith("olane")]
    listing = Path(session.create_tmp(), "requirements.in")
    listing.write_text("\n".join(wanted), encoding="utf-8")
    session.run(
        *("uv", "pip", "compile", "--universal", "--python-version=3.11", "--no-annotate"),
        *("--custom-compile-command=nox -s lock", "--output-file=requirements.lock", "-q", listing),
    )
