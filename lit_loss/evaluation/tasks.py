"""Finding and loading the harness's tasks."""

import difflib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager
from lm_eval.utils import pattern_match, simple_parse_args_string

from lit_loss.data.files.limits import one_line


class Tasks:
    """Takes the place of the harness's ``TaskManager`` for one run, and keeps the tasks that it has loaded.

    They are loaded only when the harness asks, after it has set its seeds, since some shuffle their answers then.
    If there are several, ``try_generating`` is then called with each distinct set of generation arguments.
    """

    def __init__(
        self, specs: Sequence[Any], options: Mapping[str, Any], try_generating: Callable[[Mapping[str, Any]], None]
    ) -> None:
        manager, include_path, metadata = (options.get(name) for name in ("task_manager", "include_path", "metadata"))
        if not specs:
            raise ValueError("There are no tasks. Give their names, or their YAML files.")
        if manager is not None and (include_path is not None or metadata is not None):
            raise ValueError("include_path and metadata have no effect beside a task_manager. Give them to that.")
        if include_path is not None and not Path(include_path).is_dir():
            raise ValueError(f"include_path must be a folder of tasks, but {include_path} is none.")
        specs = [os.fspath(spec) if isinstance(spec, os.PathLike) else spec for spec in specs]
        for spec in filter(_is_yaml, specs):
            if not Path(spec).expanduser().is_file():
                raise FileNotFoundError(f"The task file {spec} does not exist.")
        self._options, self._names = options, ", ".join(spec if isinstance(spec, str) else "A task" for spec in specs)
        with self._naming():
            self._manager = manager or _manager_for(specs, include_path, metadata)
            self.specs = [found for spec in specs for found in self._matching(spec)]
        self._try_generating = try_generating
        self.task_index = self._manager.task_index
        self.tasks: Mapping[str, Any] = {}
        self.groups: Mapping[str, Any] = {}

    def load(self, specs: Any) -> Any:
        with self._naming():
            loaded = self._manager.load(specs)
        self.tasks, self.groups = loaded["tasks"], loaded["groups"]
        if not self.tasks:
            raise ValueError("The groups hold no tasks. Give the folder of their YAML files as include_path.")
        self._warn_of_unused(self._options)
        if len(self.tasks) > 1:
            for arguments in self._generation_arguments():
                self._try_generating(arguments)
        return loaded

    def _generation_arguments(self) -> list[dict[str, Any]]:
        given = self._options.get("gen_kwargs") or {}
        given = simple_parse_args_string(given) if isinstance(given, str) else given
        writing = [task for task in self.tasks.values() if task.OUTPUT_TYPE == "generate_until"]
        found = [{**(task.get_config("generation_kwargs") or {}), **given} for task in writing]
        return list({repr(arguments): arguments for arguments in found}.values())

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # of YAML, of a template, of the hub or of any format's reader
            cause = f" ({one_line(error.__cause__)})" if error.__cause__ else ""
            kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
            raise ValueError(f"{self._names} cannot be loaded: {kind}{one_line(error)}{cause}.") from error

    def _warn_of_unused(self, options: Mapping[str, Any]) -> None:
        """The harness passes over these options without a warning."""
        fixed = [name for name, task in self.tasks.items() if task.get_config("num_fewshot") == 0]
        rolling = [name for name, task in self.tasks.items() if task.OUTPUT_TYPE == "loglikelihood_rolling"]
        if options.get("num_fewshot") and fixed:
            _warn(f"num_fewshot has no effect on {', '.join(fixed)}, whose config sets it to 0.")
        for name in ("num_fewshot", "apply_chat_template", "system_instruction"):
            if options.get(name) and rolling:
                _warn(f"{name} has no effect on {', '.join(rolling)}, whose texts are scored without a prompt.")
        if options.get("gen_kwargs") and all(task.OUTPUT_TYPE != "generate_until" for task in self.tasks.values()):
            _warn("gen_kwargs has no effect, since no task generates text.")

    def _matching(self, spec: Any) -> list[Any]:
        if not isinstance(spec, str) or _is_yaml(spec):
            return [spec]
        if found := pattern_match([spec], self._manager.all_tasks):
            return found
        close = difflib.get_close_matches(spec, self._manager.all_tasks)
        advice = f"Similar names are {', '.join(close)}" if close else "Give a YAML file, or its folder as include_path"
        advice = "Give that folder as include_path, and name its tasks" if Path(spec).is_dir() else advice
        raise ValueError(f"there is no task named {spec}. {advice}")


@contextmanager
def explaining_too_few_examples() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Sample larger than population"):  # as `random.sample` says it
            raise
        raise ValueError("A task has fewer examples than num_fewshot asks for. Lower num_fewshot.") from error


def _manager_for(specs: Sequence[Any], include_path: Any, metadata: Any) -> TaskManager:
    """Reading the harness's own thousands of tasks takes some ten seconds, so it is done only if one may be meant."""
    local = TaskManager(include_path=include_path, include_defaults=False, metadata=metadata)

    def is_local(spec: Any) -> bool:
        if _is_yaml(spec):
            spec = yaml.load(Path(spec).expanduser().read_bytes(), yaml.BaseLoader)  # which runs no `!function`
            if not (isinstance(spec, Mapping) and any(map(spec.get, ("task", "group", "include")))):
                raise ValueError("it must be a mapping with a name as `task` or `group`")
            return not isinstance(spec.get("task"), list) or is_local(spec)
        if isinstance(spec, Mapping):
            members = spec.get("task")
            if isinstance(members, list):
                return all(map(is_local, members))
            return members in local.all_subtasks or not spec.keys().isdisjoint({"dataset_path", "custom_dataset"})
        if spec in local.all_groups:
            return is_local(str(local.task_index[spec].yaml_path))
        return not isinstance(spec, str) or spec in local.all_subtasks

    return local if all(map(is_local, specs)) else TaskManager(include_path=include_path, metadata=metadata)


def _is_yaml(spec: Any) -> bool:
    return isinstance(spec, str) and spec.lower().endswith((".yaml", ".yml"))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
