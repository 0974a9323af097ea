"""Keeps track of the objects that a `TorchState` restores in place, wherever in the state they are."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

from hvdcpp._elastic import peers, rollback
from hvdcpp._elastic.layout import Bytes
from hvdcpp._elastic.packing import pack, unpack
from hvdcpp._elastic.saved import Saved
from hvdcpp._elastic.state import broadcast_packed
from hvdcpp.torch.elastic._groups import FirstGroups, SavedGroups
from hvdcpp.torch.elastic._handlers import ModelStateHandler, StateHandler, handler_class_for
from hvdcpp.torch.elastic._nested_module import NestedModuleHandler
from hvdcpp.torch.elastic._rebuilding import build_of, kind_of, rebuild_objects, store_objects
from hvdcpp.torch.elastic._references import References, Search


def new_handler(value: Any) -> StateHandler:
    """A handler for a nested object, which it has saved."""
    handler_class = handler_class_for(value)
    assert handler_class
    handler = NestedModuleHandler(value) if handler_class is ModelStateHandler else handler_class(value)
    if handler._packed_copy is None:
        handler.save()
    return handler


def is_nested(key: str) -> bool:
    return key.endswith("]")


class Objects:
    """The handlers of a state, by their keys.

    An object that was passed to the constructor has its keyword as its key. One that is found in a value,
    because it was assigned later or lies in a container, is nested, and has a key such as "optimizers[1]".

    A restart runs the script's set-up again, which gives the same objects the same keys. Only those that
    appeared after the state's first run had begun are lacking then, so a commit holds them whole.
    """

    def __init__(self, keyword_handlers: Mapping[str, StateHandler]) -> None:
        self._keyword_handlers = keyword_handlers
        self._nested: dict[str, StateHandler] = {}
        self._late_keys: set[str] = set()
        # Of the keywords whose objects a run has replaced.
        self._first_kinds: dict[str, tuple[object, object]] = {}
        self._saved_groups: SavedGroups | None = None
        self._packed_late = Saved()
        self.first_groups: FirstGroups | None = None  # Set when the first run begins.

    def handlers(self) -> dict[str, StateHandler]:
        return {**self._keyword_handlers, **self._nested}

    def by_key(self) -> dict[str, Any]:
        return {key: handler.value for key, handler in self.handlers().items()}

    def references(self) -> References:
        return References(self.by_key())

    def replace(self, keyword: str, value: object) -> None:
        handler = self._keyword_handlers[keyword]
        if self.first_groups and value is not handler.value:
            self._first_kinds.setdefault(keyword, build_of(handler.value))
        handler.set_value(value)

    def store_values(self, saved: Saved, values: Mapping[str, Any]) -> None:
        """Pack the values with references to the objects, and look after exactly the objects in them."""
        search = Search(self.by_key())
        saved.store(values, search)
        if search.unknown:
            for name, value in values.items():
                self._add_unknown(name, value)
            search = Search(self.by_key())
            saved.store(values, search)
            if search.unknown:  # Their owner makes them anew whenever it is pickled.
                saved.store(values, self.references())
        self._keep({key: handler for key, handler in self._nested.items() if key in search.used_keys})

    def _add_unknown(self, name: str, value: object) -> None:
        unknown = Search(self.by_key()).through(value).unknown.values()
        keys = (key for number in itertools.count() if (key := f"{name}[{number}]") not in self._nested)
        added = {key: new_handler(item) for item, key in zip(unknown, keys)}
        self._keep({**self._nested, **added}, late_keys=set(added) if self.first_groups else set())

    def _keep(self, nested: dict[str, StateHandler], late_keys: set[str] | None = None) -> None:
        rollback.assign(self, "_nested", nested)
        rollback.assign(self, "_late_keys", self._late_keys.union(late_keys or ()) & nested.keys())

    def save_groups(self) -> None:
        rollback.assign(self, "_saved_groups", SavedGroups(self.by_key()))

    def restore_groups(self) -> None:
        if self._saved_groups:
            self._saved_groups.restore(self.by_key())

    def keys_to_rebuild(self) -> set[str]:
        """If one replaced object is of another kind, all are rebuilt, since they may refer to each other."""
        is_other_kind = any(map(self._is_other_kind, self._first_kinds))
        return self._late_keys.union(self._first_kinds if is_other_kind else ())

    def _is_other_kind(self, keyword: str) -> bool:
        others = self.by_key()
        value = others.pop(keyword)
        (kind, formula), (first_kind, first_formula) = build_of(value), self._first_kinds[keyword]
        if kind != first_kind or formula == first_formula:
            return kind != first_kind
        try:
            pack(value, References(others))
        except Exception as error:  # The script may assign it anew at each start, so the commit goes on.
            warnings.warn(
                f"state.{keyword} has a new function that does not pickle ({error}). After a restart it has "
                "the one that the script set up, so assign it again then.",
                stacklevel=1,
            )
            return False
        return True

    def pack_whole(self, keys: set[str]) -> Saved | None:
        if not keys:
            self._packed_late = Saved()
            return None
        had_place = self.first_groups.had_place if self.first_groups else lambda *_: True
        store_objects(self._packed_late, self.by_key(), keys, had_place)
        return self._packed_late

    def rebuild(self, packed: Bytes) -> dict[str, Any]:
        """Take over what `pack_whole` gave in another process. The caller assigns the keywords' objects."""
        rebuilt = rebuild_objects(packed, self.by_key())
        nested = {key: new_handler(value) for key, value in rebuilt.items() if is_nested(key)}
        self._keep({**self._nested, **nested}, late_keys=set(nested))
        return rebuilt

    def sync_nested(self) -> None:
        """Give every rank the nested objects of rank 0, in its order. Their handlers then sync the states."""
        own_kinds = {key: kind_of(handler.value) for key, handler in self._nested.items()}
        kinds = broadcast_packed(own_kinds)
        if kinds:
            own_lacking = [key for key, kind in kinds.items() if own_kinds.get(key) != kind]
            gathered = peers.gather_bytes(pack(own_lacking), "hvdcpp.sync.lacking")
            lacking = {key for keys in gathered for key in unpack(keys)}
            saved = self.pack_whole(lacking)
            packed: Bytes = saved.block.view if saved and saved.block else bytearray()
            if (packed := peers.broadcast_bytes(packed, "hvdcpp.sync.objects")) and peers.rank() != 0:
                self.rebuild(packed)
            self._late_keys = self._late_keys | lacking
        self._keep({key: self._nested[key] for key in kinds})

    def relink(self, loaded: Any, present: Any) -> Any:
        """Format 1 stored copies of the objects in a value. They pass their states to those in `present`."""
        copies, live = (Search(self.by_key()).through(value) for value in (loaded, present))
        pairs = list(zip(copies.found.values(), live.found.values()))
        is_alike = len(copies.found) == len(live.found) and all(kind_of(a) == kind_of(b) for a, b in pairs)
        if not copies.unknown or not is_alike:
            return loaded
        links = self.references()
        for copy, original in pairs:
            links.by_id[id(copy)] = reference = links.by_id[id(original)]
            if len(reference) == 1 and (handler := self._nested.get(reference[0])):
                source = new_handler(copy)
                if isinstance(source, NestedModuleHandler):  # Any of the copy's numbers may have changed.
                    source.settings = {}
                    source.save()
                handler._packed_copy = source._packed_copy
                handler._adopt_attributes(source._carried_values())
        return unpack(pack(loaded, links), links)


def warn_of_rebuilt(keys: list[str]) -> None:
    if keys and peers.rank() == 0:
        names = ", ".join(dict.fromkeys(f"state.{key.partition('[')[0]}" for key in keys))
        warnings.warn(
            f"{names}: what was assigned during training has been rebuilt from the commit, so use it only "
            "through the state. An object that the script assigns in its place starts afresh.",
            stacklevel=1,
        )
