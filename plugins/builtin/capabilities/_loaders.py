"""One lane's prompt loaders, in order."""

from typing import Any

from olane import ErrorCode, OlaneError, PromptLoader
from olane.kit import Runner, model_names


class Prompts:
    def __init__(self, runner: Runner) -> None:
        node = runner.router.registry.nodes.get(runner.state.start.node)
        of_node = getattr(node, "get_prompt_loader", lambda: None)()
        loaders = (runner.equipment.prompt_loader, of_node, *runner.services.prompt_loaders)
        self._loaders: list[PromptLoader] = [loader for loader in loaders if loader]
        self._provider = model_names(runner.state.model)[0].partition(":")[0]

    async def for_type(self, type: str, /, **params: Any) -> str:
        for loader in self._loaders:
            text = await loader.load_prompt_for_type(type, params, self._provider)
            if text is not None:
                return text
        raise _missing(type)

    async def message(self, name: str, default: str = "", /, **params: Any) -> str:
        for loader in self._loaders:
            if text := await loader.load_message(name, params, self._provider):
                return text
        if not default:
            raise _missing(name)
        return default


def prompts_of(runner: Runner) -> Prompts:
    if Prompts not in runner.locals:
        runner.locals[Prompts] = Prompts(runner)
    prompts: Prompts = runner.locals[Prompts]
    return prompts


def _missing(name: str) -> OlaneError:
    return OlaneError(f"No prompt loader has a text for {name!r}.", ErrorCode.NOT_CONFIGURED)
