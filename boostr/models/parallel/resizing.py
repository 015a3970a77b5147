"""Changes the number of rows of an embedding or a head. The last rank gains or loses them."""

import copy
from dataclasses import replace

from torch import nn

from boostr.models.parallel.shares import Share


def with_rows(share: Share, rows: int) -> Share:
    """Return the share of a table that has been cut short or extended to so many rows."""
    *others, [last] = share.all_ranges
    if rows <= last.start:
        raise ValueError(f"a table that is split over ranks cannot shrink to {rows} rows")
    all_ranges = *others, (range(last.start, rows),)
    return replace(share, shape=(rows, *share.shape[1:]), all_ranges=all_ranges)


def set_table_rows(table: nn.Module, rows: int) -> range:
    """Record a table's new size, split or not. Return the rows that its weight must now hold."""
    own = range(rows)
    if (record := copy.copy(vars(table).get("_split"))) is not None:  # copies share the old one
        record.planned = {name: with_rows(share, rows) for name, share in record.planned.items()}
        [own] = record.planned["weight"].ranges
        record.sizes, record.tokens = record.planned["weight"].lengths, own
        vars(table)["_split"] = record
    for name in {"num_embeddings", "out_features"} & vars(table).keys():
        setattr(table, name, rows)
    return own
