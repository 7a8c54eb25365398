"""Running each launch of a recording again, from the memory that it had, and comparing every byte."""

import numpy as np

from emu.dtypes.formats import Array
from emu.errors import InputError, UnsupportedError, located
from emu.host import memory
from emu.host.copying import address_of
from emu.isa.catalog import targets
from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.ptx.arguments import bind
from emu.ptx.assembler import find_ptxas
from emu.ptx.faults import KernelFault
from emu.ptx.launching import own_buffer
from emu.ptx.program import Program
from emu.ptx.recording.differences import Difference, first_difference
from emu.ptx.recording.folder import Recording
from emu.ptx.recording.outcomes import Outcome, Replay, Status
from emu.ptx.recording.records import POINTER_BYTES, Contents, Parameter, Pointer, RecordedLaunch
from emu.ptx.report import Report
from emu.ptx.tensor_maps import Tiling
from emu.ptx.workers import aligned_zeros

_ALIGNMENT = 512  # That of PyTorch's allocations on a GPU.


def replay(recording: Recording, target: TargetLike | None = None) -> Replay:
    """By default on the target that each launch ran on."""
    chosen, outcomes = None if target is None else find_target(target), []
    programs: dict[tuple[object, ...], Program] = {}
    for number, launch in enumerate(recording.launches, 1):
        with located(f"{recording.folder}: launch {number}"):
            chip = chosen or _own_target(launch)
            key = launch.ptx, launch.options, chip
            try:
                if key not in programs:
                    text = recording.text(launch.ptx)
                    programs[key] = Program(text, chip, options=launch.options, ptxas=find_ptxas(chip))
                difference, notes = _run(recording, launch, programs[key], chip)
            except (UnsupportedError, KernelFault) as error:
                status: Status = "faulted" if isinstance(error, KernelFault) else "not run"
                outcomes.append(Outcome(number, launch, chip.name, status, error=str(error)))
            else:
                status = "differs" if difference else "same"
                outcomes.append(Outcome(number, launch, chip.name, status, difference, notes=notes))
    return Replay(str(recording.folder), outcomes)


def _own_target(launch: RecordedLaunch) -> Target:
    """Only a built-in one, since a recording may not make us read a file outside it."""
    name = launch.ran_by.target
    for chip in targets().values():
        if name in (chip.name, chip.architecture, *chip.aliases):
            return find_target(name)
    raise InputError(f"it ran on {name}, which is not a built-in target. Give --target")


def _run(
    recording: Recording, launch: RecordedLaunch, program: Program, chip: Target
) -> tuple[Difference | None, tuple[str, ...]]:
    kernel, report, held = program[launch.kernel], Report(chip.name), _Memory(recording, launch)
    pairs = list(zip(launch.allocations, held.arrays, strict=True))
    buffers = [own_buffer(array, allocation.views[0].name, is_writable=True) for allocation, array in pairs]
    arguments = bind(kernel.parameters, list(map(held.argument, launch.parameters)))._replace(buffers=buffers)
    kernel.launch(launch.grid, launch.block, arguments, launch.shared_mem, report, cluster=launch.cluster)
    notes = [f"not modelled: {text}" for text in (*report.not_modelled, *launch.doubts)]
    if (assembler := report.launches[0].assembler) != launch.assembler:
        notes.append(f"it was assembled by {launch.assembler}, and the replay asked {assembler or 'no ptxas'}")
    for allocation, array in pairs:
        recorded = held.bytes_of(allocation.after, allocation.size) if allocation.after else array
        if difference := first_difference(allocation, recorded, array):
            return difference, tuple(notes)
    return None, tuple(notes)


class _Memory:
    """A launch's allocations at new addresses, as they were before it."""

    def __init__(self, recording: Recording, launch: RecordedLaunch) -> None:
        self._recording, sizes = recording, [allocation.size for allocation in launch.allocations]
        memory.require(sum(sizes) + 3 * max(sizes, default=0), "its memory")  # Comparing takes three copies of one.
        self.arrays = [aligned_zeros(item.skew + item.size, _ALIGNMENT)[item.skew :] for item in launch.allocations]
        for allocation, array in zip(launch.allocations, self.arrays, strict=True):
            if allocation.before:
                array[:] = self.bytes_of(allocation.before, allocation.size)

    def bytes_of(self, contents: Contents, size: int) -> Array:
        data = bytearray(self._recording.data(contents.data, size))
        for offset, pointer in contents.pointers:
            data[offset : offset + POINTER_BYTES] = self._address(pointer).to_bytes(POINTER_BYTES, "little")
        return np.frombuffer(data, np.uint8)

    def argument(self, parameter: Parameter) -> int | bytes | None:
        if tiled := parameter.tensor_map:
            layout = tiled.element, tiled.shape, tiled.strides, tiled.box, tiled.swizzle, tiled.fills_with_nan
            return Tiling(self._address(tiled.start), *layout).encoded()
        if parameter.pointer:
            return self._address(parameter.pointer)
        return bytes.fromhex(parameter.hex) if parameter.hex else parameter.integer

    def _address(self, pointer: Pointer) -> int:
        return address_of(self.arrays[pointer.allocation]) + pointer.offset
