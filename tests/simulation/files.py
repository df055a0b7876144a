"""Files whose bytes follow from their names, so that any reader can check them."""

from olane import File

_PNG = b"\x89PNG\r\n\x1a\n"


def file_named(name):
    content = f"The bytes of {name}.".encode()
    return File(_PNG + content if name.endswith(".png") else content, name)


def files_of_an_intent(scenario, lane):
    """All the lanes of a scope have one image, whose bytes must outlive the delete of any."""
    if not lane.request.has_files or lane.parent:
        return []
    names = [f"{lane.plays}.txt"]
    if scenario.context_tokens > 10_000:
        names.append(f"{lane.scope}.png")
    return [file_named(name) for name in names]


def check_file(ledger, lane, file):
    if file.data != file_named(file.name).data or not file.name.startswith(lane.scope):
        ledger.fail(f"{lane.label} read {file.name}, and got {file.data!r}.")


def check_has_files(scenario, ledger, lane, files):
    for file in files:
        check_file(ledger, lane, file)
    given = {file.name for file in files_of_an_intent(scenario, lane)}
    if missing := given - {file.name for file in files}:
        ledger.fail(f"{lane.label} has lost its files {missing}.")
