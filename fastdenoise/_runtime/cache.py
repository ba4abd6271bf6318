"""The one cache, from a call's signature to what runs it. Validating and planning outlast a small kernel."""

import numbers
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from fastdenoise._torch_internals import create_tensor_guard, get_thread_modes

_MAX_ENTRY_COUNT = 8192
_MAX_ENTRIES_PER_SIZE = 64

Entry = tuple[Callable[..., bool], list[type] | None, Any]


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, (str, numbers.Number))


def _list_nested_types(settings: Sequence[Any]) -> list[type]:
    return [type(item) for value in settings if type(value) is tuple for item in value]


class PlanCache:
    """Two calls have one signature if their settings are equal and of the same types, their tensors have the same
    form, their other operands have the same types, and the thread's modes are the same."""

    def __init__(self) -> None:
        # By all but the tensors' forms: a function that selects the tensors, and the entries by the first one's size.
        self._groups: dict[Hashable, tuple[Callable[[Any], Sequence[Tensor]], dict[int, list[Entry]]]] = {}
        self._entry_count = 0

    def clear(self) -> None:
        self._groups, self._entry_count = {}, 0

    def get[Settings: tuple[Any, ...], Result](
        self,
        create: Callable[[Sequence[Any], Settings], tuple[Result, bool]],
        operands: tuple[Any, ...],
        settings: Settings,
    ) -> Result:
        """The result of `create(operands, settings)`, which also returns whether that result may be cached."""
        # The types count, since 4 == 4.0 and only one of them is a patch size.
        key = create, get_thread_modes(), settings, tuple(map(type, operands + settings))
        try:
            select_tensors, entries_by_size = self._groups[key]
            tensors = select_tensors(operands)
            for matches, nested_types, result in entries_by_size[tensors[0].numel()]:
                if matches(*tensors) and (not nested_types or nested_types == _list_nested_types(settings)):
                    return result
        except (KeyError, TypeError):  # a new signature, an unhashable setting or a symbolic size
            pass

        result, is_cacheable = create(operands, settings)
        if is_cacheable and all(map(_is_immutable, settings)):
            self._add(key, operands, _list_nested_types(settings), result)
        return result

    def _add(self, key: Hashable, operands: tuple[Any, ...], nested_types: list[type], result: Any) -> None:
        if self._entry_count >= _MAX_ENTRY_COUNT:
            self.clear()
        first, *others = [index for index, operand in enumerate(operands) if isinstance(operand, Tensor)]
        select_tensors = operator.itemgetter(first, *others) if others else operator.itemgetter(slice(first, first + 1))
        tensors = select_tensors(operands)
        _, entries_by_size = self._groups.setdefault(key, (select_tensors, {}))
        entries = [(create_tensor_guard(tensors), nested_types, result), *entries_by_size.get(tensors[0].numel(), ())]
        entries_by_size[tensors[0].numel()] = entries[:_MAX_ENTRIES_PER_SIZE]
        self._entry_count += 1


plan_cache = PlanCache()
