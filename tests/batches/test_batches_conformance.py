"""The batch model, through the suite that every model passes."""

import pytest
from batches_support import quick_model

from billing_server import text, turns_taken, use
from olane.testing import ModelConformance


class TestAnthropicBatchModel(ModelConformance):
    @pytest.fixture
    def make_model(self, server):
        def make(turns):
            def script(request):
                turn = turns[min(turns_taken(request), len(turns) - 1)]
                if isinstance(turn, str):
                    return [text(turn)]
                return [use(name, **arguments) for name, arguments in turn]

            server.script = script
            return quick_model(gather_seconds=0.01)

        return make
