"""Who keeps the state of which parameter of a sharded optimizer, and how it gets to the others."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hvdcpp._core import ProcessSet, rank
from hvdcpp._native import HorovodInternalError
from hvdcpp.torch._collectives import Max, allreduce_, broadcast_large_object, broadcast_object
from hvdcpp.torch._sharding import shares
from hvdcpp.torch._sharding.exchange import WeightExchange
from hvdcpp.torch._sharding.gather import gather_objects
from hvdcpp.torch._sharding.partition import alias_groups, divide, size_of

State = dict[Any, Any]

# A member's vote is a digest of what all must have alike. Its last bit says whether it has loaded a state.
_ABSENT = -1
_DIGESTS = 1 << 61


class _HostCopy(NamedTuple):
    """The state of a parameter that another rank owns. It is kept in host memory, to spare the GPU's."""

    state: State
    from_gpu: list[Any]

    @classmethod
    def of(cls, state: State) -> _HostCopy:
        keys = [key for key, value in state.items() if isinstance(value, Tensor) and value.is_cuda]
        return cls({**state, **{key: state[key].cpu() for key in keys}}, keys)

    def on_device_of(self, parameter: Tensor) -> State:
        return {**self.state, **{key: self.state[key].to(parameter.device) for key in self.from_gpu}}


class Shards:
    """A parameter gets its owner with its first gradient or state, so frozen ones do not tilt the balance."""

    def __init__(self, optimizer: Optimizer, process_set: ProcessSet) -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._process_set = process_set
        self._members, self._position = self._find_members()
        self._owners: dict[Tensor, int] = {}
        self._owners_digest = 0
        # The parameters that were in the groups when the owners were last brought up to date.
        self._known: list[Tensor] = []
        self._host_copies: dict[Tensor, _HostCopy] = {}
        self._is_loaded = False
        # Whether this rank has all of the state, its own share and host copies of the rest.
        self.is_whole = True
        # False once the optimizer has proved unfit. Every member then keeps and updates everything.
        self.is_enabled = True
        # The members have the same stamp while their shares belong to the same state.
        self._stamp = 0
        self.partition(is_loaded=any(optimizer.state.values()))

    def _find_members(self) -> tuple[list[int], int]:
        members = list(self._process_set.ranks) if self._process_set.included() else [rank()]
        return members, members.index(rank())

    def _parameters(self) -> list[Tensor]:
        groups = map(operator.itemgetter("params"), self._optimizer.param_groups)
        listed = list(itertools.chain.from_iterable(groups))
        return list(dict(zip(map(id, listed), listed)).values())

    def _owners_of(self, parameters: Iterable[Tensor], default: int) -> Iterator[int]:
        """Every step asks, so this goes by ids: a tensor's hash is Python code."""
        by_id = dict(zip(map(id, self._owners), self._owners.values()))
        return map(by_id.get, map(id, parameters), itertools.repeat(default))

    def _having_owner(self, parameters: Iterable[Tensor]) -> Iterator[bool]:
        return map(_ABSENT.__ne__, self._owners_of(parameters, _ABSENT))

    def mine(self) -> list[Tensor]:
        """The parameters that this rank updates."""
        parameters = self._parameters()
        is_mine = map(self._position.__eq__, self._owners_of(parameters, self._position))
        return list(itertools.compress(parameters, is_mine))

    def likely_share(self) -> set[Tensor]:
        """This rank's parameters, if all that are trainable and have no owner yet got one now."""
        newcomers = [
            p for p in self._parameters() if p.requires_grad and p not in self._owners and not is_lazy(p)
        ]
        owners = divide(list(map(size_of, newcomers)), self._loads())
        others = {parameter for parameter, owner in zip(newcomers, owners) if owner != self._position}
        return set(self.mine()) - others

    def is_mine(self, parameter: Tensor) -> bool:
        return self._owners.get(parameter, self._position) == self._position

    def follow(self) -> None:
        """Partitions the state again if the runtime has started again with other ranks."""
        found = self._find_members()
        if found != (self._members, self._position):
            self.require_whole("a job with other ranks")
            self._members, self._position = found
            self.partition(is_loaded=True)

    def require_whole(self, purpose: str) -> None:
        if not self.is_whole:
            raise RuntimeError(
                f"{purpose} needs all of the optimizer's state, but with shard=True this rank has only its "
                "share. Call optimizer.consolidate_state_dict() on every rank first, and after the last "
                "step. With to=, only that rank gets the state."
            )

    def on_load(self) -> None:
        self._host_copies, self.is_whole = {}, True
        self.partition(is_loaded=True)

    def partition(self, is_loaded: bool) -> None:
        """Divides a whole state, and moves the others' shares to the host. Ranks need not do so together."""
        if not self.is_enabled:
            return
        state = self._optimizer.state
        stateful = [p for p in self._parameters() if p in self._host_copies or state.get(p)]
        self._owners, self._is_loaded, self._known = {}, is_loaded, self._parameters()
        self._assign(stateful)
        for parameter in stateful:
            if self.is_mine(parameter):
                if parameter in self._host_copies:
                    state[parameter] = self._host_copies.pop(parameter).on_device_of(parameter)
            elif parameter not in self._host_copies:
                self._host_copies[parameter] = _HostCopy.of(state.pop(parameter))
        self._stamp = shares.stamp_of({parameter: self.state_of(parameter) for parameter in stateful})

    def state_of(self, parameter: Tensor) -> State:
        """What this rank has of the parameter's state, wherever that is kept."""
        copy = self._host_copies.get(parameter)
        return self._optimizer.state.get(parameter, {}) if copy is None else copy.state

    def state_on_device(self, parameter: Tensor, convert: Callable[[State], State]) -> State:
        """The same, after `convert` and on the devices that a step needs."""
        state, copy = convert(self.state_of(parameter)), self._host_copies.get(parameter)
        return state if copy is None else copy._replace(state=state).on_device_of(parameter)

    def disable(self) -> None:
        """Moves the whole state into the optimizer, and stops dividing it."""
        self.take_in_copies("going on without sharding")
        self._owners, self._owners_digest, self._is_loaded, self.is_enabled = {}, 0, False, False

    def take_in_copies(self, purpose: str) -> list[Tensor]:
        """Moves the host copies into `optimizer.state`, which is then whole, and returns their parameters."""
        self.require_whole(purpose)
        copies, self._host_copies = self._host_copies, {}
        state = self._optimizer.state
        for parameter in self._parameters() if copies else ():
            entry = state.pop(parameter, None)  # The entries get the order of the parameters.
            if parameter in copies or entry is not None:
                state[parameter] = copies[parameter].on_device_of(parameter) if parameter in copies else entry
        return list(copies)

    @contextlib.contextmanager
    def lending_copies(self) -> Iterator[None]:
        """Inside it, `optimizer.state` has the host copies too. Changes to them are kept."""
        lent = self.take_in_copies("this method")
        try:
            yield
        finally:
            state = self._optimizer.state
            for parameter in lent:
                if parameter in state and not self.is_mine(parameter):
                    self._host_copies[parameter] = _HostCopy.of(state.pop(parameter))

    def _loads(self) -> list[int]:
        loads = [0] * len(self._members)
        for parameter in self.owned():
            loads[self._owners[parameter]] += size_of(parameter)
        return loads

    def _assign(self, newcomers: Sequence[Tensor]) -> None:
        parameters, loads = self._parameters(), self._loads()
        # Aliases get one owner, or the gathering of one would overwrite the update of the other.
        unowned: list[list[Tensor]] = []
        for aliases in alias_groups([*self.owned(), *newcomers]):
            owners = {self._owners[parameter] for parameter in aliases if parameter in self._owners}
            if len(owners) > 1:
                raise ValueError(
                    "With shard=True, parameters that different ranks update have come to share memory. "
                    "Tie them before the first step, or consolidate the optimizer and wrap it again."
                )
            if owners:
                (owner,) = owners
                loads[owner] += sum(
                    size_of(parameter) for parameter in aliases if parameter not in self._owners
                )
                self._owners.update(dict.fromkeys(aliases, owner))
            else:
                unowned.append(aliases)
        for aliases, owner in zip(
            unowned, divide([sum(map(size_of, aliases)) for aliases in unowned], loads)
        ):
            self._owners.update(dict.fromkeys(aliases, owner))
        self._owners_digest = hash(tuple(self._owners.get(parameter, _ABSENT) for parameter in parameters))

    def _have_changed(self, parameters: Sequence[Tensor]) -> bool:
        is_same = len(parameters) == len(self._known) and all(map(operator.is_, parameters, self._known))
        return self.is_enabled and not is_same

    def _follow_parameters(self, parameters: list[Tensor]) -> bool:
        """All members call this once the groups have changed. Returns whether state has been handed over.

        A program that prunes or grows a parameter hands its state to the new one, and only the owner of the
        old one has any. That member must own the new one too.
        """
        state = self._optimizer.state
        held = [self._position if p not in self._owners and state.get(p) else None for p in parameters]
        # The highest value is kept, so the lowest travels negated.
        flags = [
            (-1, -len(self._members)) if position is None else (position, -position) for position in held
        ]
        ballot = torch.tensor(flags, dtype=torch.int64, device="cpu")
        votes = allreduce_(ballot, name="hvdcpp.shards.state", op=Max, process_set=self._process_set).tolist()
        heirs = {p: highest for p, (highest, lowest) in zip(parameters, votes) if highest == -lowest}
        self._owners = {**{p: self._owners[p] for p in self.owned()}, **heirs}
        self._known = parameters
        self._assign([])
        return bool(heirs)

    def whole_state(self, purpose: str, on_devices: bool) -> defaultdict[Tensor, Any]:
        """`optimizer.state` as it would be without sharding. `on_devices` moves the host copies back."""
        self.require_whole(purpose)
        state = self._optimizer.state.copy()
        for parameter in self._parameters():
            if (copy := self._host_copies.get(parameter)) is not None:
                state[parameter] = copy.on_device_of(parameter) if on_devices else copy.state
            elif parameter in state:
                state[parameter] = state.pop(parameter)
        return state

    def begin_update(self) -> list[Tensor]:
        """All members call this once the gradients are final. Returns the parameters that have one."""
        parameters = self._parameters()
        # The stamp does not come from `random`, whose sequence is the user's.
        has_gradient = map(
            operator.is_not, map(operator.attrgetter("grad"), parameters), itertools.repeat(None)
        )
        flags = [int.from_bytes(os.urandom(7), "little"), *has_gradient]
        have_changed, self._stamp, *votes = self._vote("step()", [self._have_changed(parameters), *flags])
        if have_changed:
            self._follow_parameters(parameters)
        moving = list(itertools.compress(parameters, votes))
        if self.is_enabled and not all(self._having_owner(moving)):
            self._assign([parameter for parameter in moving if parameter not in self._owners])
        self._host_copies, self._is_loaded, self.is_whole = {}, False, not self._owners
        return moving

    def owned(self) -> list[Tensor]:
        """The parameters that only one member updates."""
        parameters = self._parameters()
        return list(itertools.compress(parameters, self._having_owner(parameters)))

    def plan_exchange(self, moved: Sequence[Tensor]) -> WeightExchange:
        """The weights come from their owners, and those without one from the first member."""
        by_owner: list[list[Tensor]] = [[] for _ in self._members]
        list(map(list.append, map(by_owner.__getitem__, self._owners_of(moved, 0)), moved))
        return WeightExchange(by_owner, self._position, self._process_set)

    def consolidate(self, to: int | None = None) -> None:
        """Gives the whole state to the member with the global rank `to`, or to all."""
        if len(self._members) == 1:
            return
        # Some ranks may have the whole state already, after a load or a broadcast, so all decide together.
        target = _ABSENT if to is None else int(to)
        parameters = self._parameters()
        flags = [to in (None, rank()) and not self.is_whole, self._have_changed(parameters), target, -target]
        is_needed, have_changed, highest, lowest = self._vote(
            "consolidate_state_dict()", flags, compares_options=False
        )
        if highest != -lowest:
            first, second = (None if value == _ABSENT else value for value in (-lowest, highest))
            raise HorovodInternalError(
                f"consolidate_state_dict(): some ranks passed to={first} and others to={second}. Pass the "
                "same on every rank."
            )
        if have_changed and self._follow_parameters(parameters):
            is_needed, self.is_whole = True, False
        if is_needed and to is None:
            self._gather_on_all()
        elif is_needed:
            self._gather_on(target)

    def _gather_on(self, root: int) -> None:
        parameters = self._parameters()
        share = [] if root == rank() else [i for i, p in enumerate(parameters) if self._is_sent(p)]
        copies = ((i, _HostCopy.of(self._optimizer.state[parameters[i]])) for i in share)
        for index, copy in gather_objects(
            copies, len(share), root, "hvdcpp.consolidate", self._process_set, parameters
        ):
            self._host_copies[parameters[index]] = copy
        self.is_whole |= root == rank()

    def _is_sent(self, parameter: Tensor) -> bool:
        return self._owners.get(parameter) == self._position and parameter in self._optimizer.state

    def _gather_on_all(self) -> None:
        parameters = self._parameters()
        own_share = functools.partial(self._own_share, parameters)
        for root in self._members:
            share = broadcast_large_object(
                own_share, root, "hvdcpp.consolidate", self._process_set, parameters
            )
            self._host_copies.update((parameters[index], copy) for index, copy in (share or {}).items())
        self.is_whole = True

    def _own_share(self, parameters: Sequence[Tensor]) -> dict[int, _HostCopy]:
        state = self._optimizer.state
        return {i: _HostCopy.of(state[p]) for i, p in enumerate(parameters) if self._is_sent(p)}

    def share_of(self, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """This rank's share in its stored form. The first member's also holds whatever has no owner."""
        if not self._owners:
            content = state_dict() if self._position == 0 else {}
            return shares.make_share(content, self._position, len(self._members), stamp=0)
        listed = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        # A parameter that has been handed state since the last step has no owner yet.
        heirs = filter(self._optimizer.state.get, set(listed).difference(self._known))
        keepers = {**dict.fromkeys(heirs, self._position), **self._owners}
        owners = {i: keepers[parameter] for i, parameter in enumerate(listed) if parameter in keepers}
        content = state_dict()
        state = {
            key: entry for key, entry in content["state"].items() if owners.get(key, 0) == self._position
        }
        content = {**content, "state": state} if self._position == 0 else {"state": state}
        return shares.make_share(content, self._position, len(self._members), self._stamp)

    def _options(self) -> dict[str, Any]:
        """The groups' numeric options, under the names that an error gives them."""
        return {
            f"'{key}' of parameter group {index}": numbers
            for index, group in enumerate(self._optimizer.param_groups)
            for key, value in group.items()
            if key not in ("params", "param_names") and (numbers := _numbers(value)) is not None
        }

    def _vote(self, action: str, flags: list[int], compares_options: bool = True) -> list[int]:
        """The members' highest value of each flag. Raises on all unless they can act as one optimizer."""
        options = self._options() if compares_options else {}
        votes = [_ABSENT] * len(self._members)
        digest = hash((self._owners_digest, *map(options.get, sorted(options)))) % _DIGESTS
        votes[self._position] = 2 * digest + self._is_loaded
        ballot = torch.tensor(votes + flags, dtype=torch.int64, device="cpu")
        result = allreduce_(ballot, name="hvdcpp.shards", op=Max, process_set=self._process_set).tolist()
        votes = result[: len(votes)]
        if min(votes) != max(votes):
            raise HorovodInternalError(f"{action} with shard=True: {self._explain(votes, options)}")
        return result[len(votes) :]

    def _explain(self, votes: list[int], options: dict[str, Any]) -> str:
        def ranks(has_voted: Callable[[int], bool]) -> list[int]:
            return [member for member, vote in zip(self._members, votes) if has_voted(vote)]

        if joined := ranks(lambda vote: vote == _ABSENT):
            return (
                f"{_listed(joined)} called join(), where a rank cannot look after its share of the "
                "parameters. Let a rank without data go on calling zero_grad() and step(), or do not shard."
            )
        loaders = ranks(lambda vote: vote % 2 == 1)
        if len(loaders) in (0, len(votes)):
            pair = self._members[0], ranks(lambda vote: vote != votes[0])[0]
            first, second = (broadcast_object(options, r, "hvdcpp.options", self._process_set) for r in pair)
            for key in {**first, **second}:
                if first.get(key) != second.get(key):
                    return (
                        f"{key} is {first.get(key)} on rank {pair[0]} but {second.get(key)} on rank "
                        f"{pair[1]}, so their shares would be updated differently. Step schedulers alike on "
                        "every rank. An optimizer that derives it from all gradients cannot be sharded."
                    )
        return (
            f"the state that {_listed(loaders or self._members)} loaded is not on every rank. Load the same "
            "one everywhere, or call broadcast_optimizer_state() after loading."
        )


def _numbers(option: object) -> object:
    """An option in a form that hashes alike on all ranks, or None, as for a tensor on a GPU."""
    if isinstance(option, (int, float)):
        return option if option == option else None
    if isinstance(option, Tensor):
        return _numbers(option.item()) if option.is_cpu and option.numel() == 1 else None
    if isinstance(option, (tuple, list)):
        return tuple(number for number in map(_numbers, option) if number is not None) or None
    return None


def _listed(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
