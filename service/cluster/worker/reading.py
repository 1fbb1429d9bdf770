"""Parts as input to a step."""

import pyarrow as pa

from service.cluster.parts import Layout, Part
from service.cluster.worker import blocks, steps
from service.cluster.worker.blocks import Rows


def rows_of(part: Part, layout: Layout, spill: bool | None) -> Rows:
    rows = blocks.opened(steps.load(part, layout.columns, spill))
    if layout.schema is None:
        return rows
    schema = pa.ipc.read_schema(pa.py_buffer(layout.schema))
    return blocks.widened(rows, schema.with_metadata(rows.schema.metadata or {}))


def data_of(part: Part, layout: Layout, spill: bool | None) -> steps.Data:
    """The file itself, unless its types must be widened."""
    return blocks.joined([rows_of(part, layout, spill)]) if part.is_odd else part
