"""Runs the tools and the environments of a step's episodes. Only rank 0 does."""

from __future__ import annotations

import inspect
import json
import random
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers.utils import get_json_schema

from isotrain import IGNORE, Policy, UserError
from isotrain_plugins.grpo.episode import Episode
from isotrain_plugins.grpo.shapes import prompt_ids
from isotrain_plugins.grpo.user_code import Hung, call_all, described, load

if TYPE_CHECKING:
    from isotrain_plugins.grpo import Grpo

Message = dict[str, Any]

_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Toolbox:
    def __init__(self, task: Grpo, policy: Policy) -> None:
        self._task, self._policy = task, policy
        self.environments: list[Any] = []  # one for each episode, if the task has a class
        self.failures: list[float] = []  # for each call, 1 if it failed

    def start(self, episodes: list[Episode]) -> list[Episode]:
        """Reset the environments, and write the tools and the observations into the prompts."""
        if self._task.environment:
            for number, episode in enumerate(episodes):
                self._reset(number, episode)
        for episode in episodes:
            record = episode.record | ({"tools": self._schemas} if self._schemas else {})
            try:
                episode.prompt_ids = prompt_ids(record, self._policy.encoder)
            except UserError as error:
                raise UserError(f"{episode.origin}: {error}") from None
            needed = len(episode.prompt_ids) + self._task.max_completion_length
            if needed > (self._policy.run.config.data.seq_len or needed):
                raise UserError(
                    f"{episode.origin}: with its tools and its completion, the prompt needs "
                    f"{needed:,} tokens. Raise data.seq_len."
                )
        if self._schemas:
            self._check_template()
        return episodes

    def respond(self, episodes: list[Episode], texts: dict[int, str]) -> list[Episode]:
        """Run the calls in these episodes' last turns. Those with results go on."""
        calls = []
        for number, text in texts.items():
            episode = episodes[number]
            message = self._parsed(text, episode.prompt_ids)
            if message.get("tool_calls") and not episode.is_truncated:
                episode.messages[-1] = message
                calls += [(number, call["function"]) for call in message["tool_calls"]]
        outcomes = call_all([partial(self._call, *call) for call in calls], self._task.timeout)
        results: dict[int, list[Message]] = {}
        for (number, call), outcome in zip(calls, outcomes, strict=True):
            if isinstance(outcome, Hung):
                raise UserError(
                    f"The tool {call['name']} failed on {episodes[number].origin}: {outcome}."
                )
            # As in TRL, the model is told of a failed call, since it may have caused the failure.
            self.failures.append(isinstance(outcome, BaseException))
            content = str({"error": str(outcome)} if self.failures[-1] else outcome)
            message = {"role": "tool", "name": call["name"], "content": content}
            results.setdefault(number, []).append(message)
        for number, messages in results.items():
            ids = self._exchange(messages)[1]
            if len(episodes[number].completion_ids) + len(ids) < self._task.max_completion_length:
                episodes[number].add_results(messages, ids)
        return episodes

    def _reset(self, number: int, episode: Episode) -> None:
        seeds = {
            "seed": self._policy.seed("environment", number) % 2**32,
            "group_seed": self._policy.seed("group", number // self._task.num_generations) % 2**32,
        }

        def reset() -> Any:
            random.seed(seeds["seed"])
            np.random.seed(seeds["seed"])
            self.environments.append(environment := load("environment", name)())
            wanted = inspect.signature(environment.reset).parameters
            given = {key: seed for key, seed in seeds.items() if key in wanted} | episode.record
            return environment.reset(**accepted(environment.reset, given))

        name = str(self._task.environment)
        (observation,) = call_all([reset], self._task.timeout)
        if isinstance(observation, BaseException):
            raise UserError(
                f"The environment {name} failed to start on {episode.origin}: "
                f"{described(observation)}"
            )
        if observation is not None:
            *earlier, last = episode.record["prompt"]
            last = last | {"content": f"{last['content']}{observation}"}
            episode.record = episode.record | {"prompt": [*earlier, last]}

    def _tools(self, number: int) -> dict[str, Callable[..., Any]]:
        tools = dict(self._functions)
        if self.environments:
            environment = self.environments[number]
            for name, _ in inspect.getmembers(type(environment), inspect.isfunction):
                if name not in ("reset", "get_reward") and not name.startswith("_"):
                    tools[name] = getattr(environment, name)
        return tools

    @cached_property
    def _functions(self) -> dict[str, Callable[..., Any]]:
        functions = (load("tools", name) for name in self._task.tools)
        return {function.__name__: function for function in functions}

    @cached_property
    def _schemas(self) -> list[dict[str, Any]]:
        schemas = []
        for name, tool in self._tools(0).items():
            try:
                schemas.append(get_json_schema(tool))
            except Exception as error:
                raise UserError(
                    f"The tool {name} needs type hints, and a docstring whose Args: section "
                    f"describes each argument: {error}"
                ) from error
        return schemas

    def _call(self, number: int, call: dict[str, Any]) -> Any:
        if not (tool := self._tools(number).get(call["name"])):
            raise ValueError(f"Tool {call['name']} not found.")
        return tool(**call["arguments"])

    def _parsed(self, text: str, prefix: list[int]) -> Message:
        """A turn's text as a message. A call that cannot be read stays text."""
        tokenizer = self._policy.run.tokenizer
        try:
            if getattr(tokenizer, "response_template", None):
                return dict(tokenizer.parse_response(text, prefix=prefix, tools=self._schemas))
            calls = [_as_call(**json.loads(found)) for found in _TOOL_CALL.findall(text)]
        except (ValueError, TypeError, RecursionError):
            calls = []
        content = _TOOL_CALL.sub("", text).strip()
        return {"role": "assistant", "content": content, "tool_calls": calls}

    def _exchange(self, results: Sequence[Message]) -> tuple[list[int], list[int]]:
        """The template's ids of a call, and those between the end of that turn and the next."""
        calls = [_as_call(result["name"], {}) for result in results]
        chat = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": calls},
            *results,
            {"role": "assistant", "content": "a"},
        ]
        row = self._policy.encoder.chat(chat)
        edges = np.flatnonzero(np.diff(row.labels != IGNORE)) + 1
        _, call, between, *_ = np.split(row.input_ids, edges)
        return call.tolist(), between.tolist()

    def _check_template(self) -> None:
        name = self._schemas[0]["function"]["name"]
        call, _ = self._exchange([{"role": "tool", "name": name, "content": "a"}])
        if not self._parsed(self._policy.run.tokenizer.decode(call[:-1]), []).get("tool_calls"):
            raise UserError(
                "The chat template writes tool calls in a form that cannot be read back. Use a "
                "tokenizer that has a response_template, or model.chat_template=chatml."
            )


def accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _as_call(name: Any, arguments: Any = None, **_: Any) -> Message:
    return {"type": "function", "function": {"name": str(name), "arguments": arguments or {}}}
