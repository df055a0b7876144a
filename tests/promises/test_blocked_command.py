"""`olane lanes` and `olane show` say what a lane lacks, and their advice finishes it."""

import json
import re
import shlex
from pathlib import Path

import pytest
from calls_blocked import LACKS, answered_lane, application
from calls_support import site as site

from olane import OlaneError
from terminal import olane

APPLICATION = """
import sys
sys.path += {folders!r}
import calls_blocked

shop = calls_blocked.node(print)
audit, limit = calls_blocked.plugins()
"""


@pytest.mark.parametrize("lacking", LACKS)
async def test_the_command_says_what_is_missing_and_its_way_out_works(site, lacking):
    await answered_lane(site)
    async with application(site, lacking) as host:
        with pytest.raises(OlaneError):
            await host.lanes.resume("job")

    listed = olane("lanes", "--store", site.url).stdout
    shown = olane("show", "job", "--store", site.url).stdout
    assert re.search(r"^job .* waiting \(blocked\)", listed, re.MULTILINE)
    for words in LACKS[lacking]:
        assert words in listed
        assert words in shown

    here = Path(__file__).parent
    file = site.folder / "FILE.py"
    file.write_text(APPLICATION.format(folders=[str(here), str(here.parent)]))
    resume = shlex.split(re.search(r"^ +olane (resume .*)$", shown, re.MULTILINE)[1])
    assert json.loads(olane(*resume, cwd=site.folder).stdout) == {"cents": 5}
