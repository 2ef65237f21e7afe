"""Keeps kernels' timings and the search's decisions on disk, as JSON with a checksum.

A file is named by a digest of all that it depends on: the graph, the planner's switches, the
device, the threads, PyTorch and snugfit's own code. Nothing in it is trusted further than that:
a plan made from a recipe is verified, and fitted to the budget, like any other.
"""

import functools
import json
import os
import tempfile
import warnings
from collections.abc import Hashable, Set
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from snugfit import native
from snugfit.compiler.numerics import digest
from snugfit.devices.cpu import CPU
from snugfit.devices.interface import Device
from snugfit.errors import InvariantError, SnugfitWarning
from snugfit.graph.costs import Cost, Costs
from snugfit.kernels import registry
from snugfit.paths import cache_folder
from snugfit.planner.pipeline import Planner
from snugfit.planner.plan import Plan, Recipe
from snugfit.sizes import MIB

FORMAT_VERSION = 1

_SOURCES = (".py", ".c", ".h", ".cu")
_FILES_KEPT = 200
_RECIPES_KEPT = 8
_NOISE_SHARE = 0.3
_MOST = 2**40
# The same job finds a little more or less room in each process, and more if it times no kernels.
_LESS_ROOM_BYTES, _MORE_ROOM_BYTES = 8 * MIB, 24 * MIB
# Variables with which PyTorch and its libraries pick other kernels.
_KERNEL_VARIABLES = ("ATEN_CPU_", "ONEDNN_", "DNNL_", "MKL_")


def folder() -> Path:
    return cache_folder() / "plans"


@functools.cache
def installation() -> str:
    paths = (path for path in Path(__file__).parents[1].rglob("*") if path.suffix in _SOURCES)
    sources = [xxhash.xxh3_64_intdigest(path.read_bytes()) for path in sorted(paths)]
    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith(_KERNEL_VARIABLES))
    cpu, kernels = CPU.conditions(), sorted([*registry.ALTERNATIVES, *native.instruction_sets()])
    return digest((FORMAT_VERSION, sources, torch.__version__, cpu, variables, kernels))


def _key(planner: Planner, device: Device) -> str:
    graph, numbers = planner.graph, dict[Hashable, int]()
    inside = (operation for _, operation, loop in planner.operations() if loop)
    structure = [
        (numbers.setdefault(op.signature(), len(numbers)), op.reads, op.writes, op.phase.value)
        for op in (*graph.operations, *inside)
    ]
    values = [(v.nbytes, v.role.value, v.tier.value, v.slot) for v in graph.values]
    modes = (torch.get_num_threads(), torch.backends.mkldnn.enabled, device.conditions())
    switches = replace(planner.config, max_memory_usage=None)
    keepable = sorted(planner.keepable)
    return digest((installation(), modes, switches, keepable, list(numbers), structure, values))


def _is_possible(cost: Cost) -> bool:
    is_size = type(cost.scratch_bytes) is int and 0 <= cost.scratch_bytes < _MOST
    are_flags = type(cost.relaid) is type(cost.guessed) is bool
    return is_size and are_flags and 0 <= cost.seconds < _MOST and registry.is_known(cost.kernel)


class DiskCache:
    """The file for one graph. `trouble` says why it could not be written, if it could not."""

    def __init__(self, planner: Planner, device: Device) -> None:
        self.trouble: str | None = None
        self._planner = planner
        self._path = folder() / f"{_key(planner, device)}.json"
        self._costs: dict[str, Cost] = {}
        self._recipes: list[tuple[str, int, Recipe]] = []
        self._written: object = None
        try:
            self._read(json.loads(self._path.read_bytes()))
            self._path.touch()
        except OSError:
            pass
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            self._discard()
        self.was_filled = bool(self._costs)

    def cost(self, signature: Hashable) -> Cost | None:
        return self._costs.get(digest(signature))

    def plan(self, request: object, room_bytes: int, costs: Costs) -> Plan | None:
        """The plan that was made for the same `request`, with about as much room."""
        for known, known_room_bytes, recipe in self._recipes:
            if (
                known == repr(request)
                and self._planner.tiles in (None, recipe.tiles)
                and -_LESS_ROOM_BYTES <= room_bytes - known_room_bytes <= _MORE_ROOM_BYTES
            ):
                try:
                    return replace(self._planner.follow(recipe, costs), cached=True)
                except (InvariantError, LookupError, TypeError, ValueError):
                    self._discard()
                    break
        return None

    def add_costs(self, costs: Costs, signatures: Set[Hashable]) -> None:
        """Decisions that were made at other prices are dropped, unless the change is only noise."""
        fresh = {digest(signature): costs[signature] for signature in signatures}
        pairs = [(self._costs.get(key, cost), cost) for key, cost in fresh.items()]
        drift = sum(abs(old.seconds - new.seconds) for old, new in pairs)
        is_alike = all(replace(old, seconds=new.seconds) == new for old, new in pairs)
        if not is_alike or drift > _NOISE_SHARE * sum(old.seconds for old, _ in pairs):
            self._recipes = []
        self._costs |= fresh

    def add_plan(self, request: object, room_bytes: int, plan: Plan) -> None:
        others = [entry for entry in self._recipes if entry[0] != repr(request)]
        self._recipes = [(repr(request), room_bytes, plan.recipe), *others][:_RECIPES_KEPT]

    def save(self) -> None:
        contents = {
            "costs": {key: astuple(cost) for key, cost in sorted(self._costs.items())},
            "recipes": [(key, room, vars(recipe)) for key, room, recipe in self._recipes],
        }
        checksum = digest(json.dumps(contents))
        if checksum == self._written:
            return
        record = {"format_version": FORMAT_VERSION, "checksum": checksum, "contents": contents}
        home = self._path.parent
        try:
            home.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=home, delete=False) as file:
                json.dump(record, file, separators=(",", ":"))
            Path(file.name).replace(self._path)
        except OSError as error:
            self.trouble = f"Plans are not cached, for {home} cannot be written: {error.strerror}."
            return
        self._written = checksum
        # Another process may be doing the same.
        with suppress(OSError):
            for path in sorted(home.iterdir(), key=lambda p: -p.stat().st_mtime)[_FILES_KEPT:]:
                path.unlink()

    def _read(self, record: Any) -> None:
        contents = record["contents"]
        if record["checksum"] != digest(json.dumps(contents)):
            raise ValueError("wrong checksum")
        self._costs = {key: Cost(*fields) for key, fields in dict(contents["costs"]).items()}
        if not all(map(_is_possible, self._costs.values())):
            raise ValueError("an impossible cost")
        self._recipes = [
            (key, int(room), Recipe(**f | {"order": tuple(f["order"]), "kept": tuple(f["kept"])}))
            for key, room, f in contents["recipes"]
        ]
        self._written = record["checksum"]

    def _discard(self) -> None:
        self._costs, self._recipes, self._written = {}, [], None
        warnings.warn(
            f"The cached plan {self._path} is damaged, so it is made again.",
            SnugfitWarning,
            stacklevel=2,
        )
