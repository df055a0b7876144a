import pytest
from applications_support import PDF, PNG, Parrot, running

from olane import Call, File, LaneNode, ModelError, OlaneError, tool, workflow


class TextOnly(Parrot):
    def check_file(self, file):
        raise ModelError("It takes only text files.")


def desk(model, *tools):
    return LaneNode("o://desk", tools=tools, model=model)


@tool(read_only=True)
async def scan() -> File:
    return File(PNG, "scan.png")


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"", "a.pdf", "is empty"),
        (PNG, "a.PDF", "labelled application/pdf, but its content is image/png"),
        (b"<html>", "a.png", "labelled image/png"),
        ("é".encode("utf-16"), "a.txt", "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_at_once(data, name, message):
    with pytest.raises(OlaneError, match=message):
        File(data, name)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "big.pdf").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(OlaneError, match="over the limit"):
        File(tmp_path / "big.pdf")


async def test_files_reach_the_model_in_later_turns_and_other_hosts(store_url):
    loaded = []

    class Reader(Parrot):
        async def reply(self, conversation, emit):
            loaded[:] = [
                await conversation.read_file(each) for each in conversation.messages[0].files
            ]
            return await super().reply(conversation, emit)

    model = Reader()
    files = [File(PDF, "a.pdf"), File(b"\xef\xbb\xbfa,b\r\n1,2", "rows.CSV")]
    async with running(store_url, desk(model)) as host:
        await host.lanes.run("read", "o://desk", files=files, thread="t")
    async with running(store_url, desk(model)) as host:
        await host.lanes.run("again", "o://desk", thread="t")
        assert [each["file"] for each in (await host.lanes.messages("t"))[0]["files"]] == [
            "a.pdf",
            "rows.CSV",
        ]
    assert loaded == files[:1]
    assert model.seen[0] == 'read\n\n<file name="rows.CSV">\na,b\n1,2\n</file>'


async def test_a_model_that_cannot_take_a_file_refuses_before_anything_is_stored(store_url):
    async with running(store_url, desk(TextOnly())) as host:
        with pytest.raises(OlaneError, match=r"cannot take the file 'a\.pdf'"):
            await host.lanes.run("read", "o://desk", files=[File(PDF, "a.pdf")])
        with pytest.raises(OlaneError, match="context window"):
            await host.lanes.run("read", "o://desk", files=[File(b"word " * 10**6, "a.txt")])
        assert await host.lanes.list() == []


@pytest.mark.parametrize("kind", [Parrot, TextOnly])
async def test_a_tools_file_is_shown_as_a_file_or_named_and_never_as_base64(store_url, kind):
    model = kind(look=[[("scan", {})]])
    async with running(store_url, desk(model, scan)) as host:
        lane = await host.lanes.run("look", "o://desk")
        assert await lane.files() == [File(PNG, "scan.png")]
    (answer,) = model.requests[-1][-1]
    assert "base64" not in answer.text
    assert (len(answer.files), "cannot be shown" in answer.text) == (
        (1, False) if kind is Parrot else (0, True)
    )


async def test_a_long_text_file_from_a_tool_is_read_in_pages(store_url):
    log = tool(lambda: File(b"line\n" * 100_000 + b"the end", "a.log"), name="log", read_only=True)
    model = Parrot(look=[[("log", {})], [("read_result", {"call": "1.1", "offset": 499_000})]])
    async with running(store_url, desk(model, log)) as host:
        await host.lanes.run("look", "o://desk")
    assert (len(model.seen[2]) < 50_000, "the end" in model.seen[4]) == (True, True)


async def test_a_file_is_stored_once_and_goes_with_its_last_lane(store_url):
    file = File(PNG + bytes(range(256)) * 4000, "a.png")
    async with running(store_url, desk(Parrot())) as host:
        lanes = [await host.lanes.run("look", "o://desk", files=[file]) for _ in range(3)]
        await host.lanes.erase([lane.id for lane in lanes[:2]])
        assert await (await host.lanes.replay(lanes[2].id)).files() == [file]
        await host.lanes.erase([lanes[2].id])
        assert await host.store.read_shared(file.attachment.data) is None


async def test_a_workflow_passes_a_tools_file_on_after_a_restart(store_url):
    @workflow
    async def describe(call: Call) -> str:
        image = await call.tool(scan)
        await call.ask("Go on?")
        return (await call.spawn("describe", files=[image, *await call.files()])).result

    model = Parrot()
    async with running(store_url, desk(model, scan, describe)) as host:
        lane = await host.lanes.run_workflow("o://desk", "describe", files=[File(PDF, "a.pdf")])
    async with running(store_url, desk(model, scan, describe)) as host:
        await (await host.lanes.load(lane.id)).answer("Yes.")
        await host.lanes.resume(lane.id)
    assert [file.name for file in model.requests[-1][0].files] == ["scan.png", "a.pdf"]


async def test_a_tool_can_ask_for_the_files_of_earlier_turns(store_url):
    @tool(read_only=True)
    async def names(turns: int, call: Call) -> list[str]:
        return [file.name for file in await call.files(turns=turns)]

    model = Parrot(list=[[("names", {"turns": turns}) for turns in (1, 2, 9)]])
    history = [{"role": "user", "files": [File(b"0", "0.txt")]}]
    async with running(store_url, desk(model, names)) as host:
        first = [File(PNG, "1.png")]
        await host.lanes.run("one", "o://desk", thread="t", files=first, chat_history=history)
        lane = await host.lanes.run("list", "o://desk", thread="t", files=[File(PDF, "2.pdf")])
    assert lane.sequence[1].result == [["2.pdf"], ["1.png", "2.pdf"], ["0.txt", "1.png", "2.pdf"]]


def test_a_csv_file_is_text_whatever_program_opens_it():
    assert File(b"a,b", "rows.csv", "application/vnd.ms-excel").text == "a,b"
