"""An array's job that computes nothing, and only slices it or changes its format."""

from msgspec.structs import replace

from gpu.program import Program, ProgramBuilder
from gpu.tasks import Arrange
from gpu.window import Window
from service.core.errors import Problem
from service.formats.schema import Schema
from service.operations.options import JobOptions


def plan_array(options: JobOptions, data: Schema, raw_answer: bool) -> tuple[Program, Schema]:
    if options.slice is not None and not data.shape:
        raise Problem("invalid_option", "The data has no axis to slice. Leave out slice.")
    if raw_answer and any(dtype[0] == ">" for dtype in data.dtypes):
        raise Problem("invalid_option", "Raw bytes are little-endian, and the data is not. Ask for npy.")
    shape, cut, ragged = data.shape or (1,), slice(*options.slice or (None,)), data.ragged
    if ragged:  # its rows are picked out as the answer is written
        ragged, cut = replace(ragged, window=Window.of(range(ragged.rows)[cut])), slice(None)
    cut = Window.of(range(shape[0])[cut]).as_slice  # with no bound that counts from the end, its length is known
    layout = Arrange(dtype="", shape=shape, cut=(cut.start, cut.stop, cut.step))
    if data.fortran:
        layout = replace(layout, shape=shape[::-1], axes=tuple(reversed(range(len(shape)))))
    build = ProgramBuilder()
    program = build.finish([build.add(replace(layout, dtype=dtype), [build.input()])[0] for dtype in data.dtypes])
    return program, replace(data, shape=data.shape and layout.result_shape, fortran=False, ragged=ragged)
